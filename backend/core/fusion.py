"""Giving a model's layers the functions of `kernels`. Only `forward` is replaced, so no parameter is renamed.

No list of architectures says which layers qualify. A small copy of each kind, with random weights, must give the
layer's own outputs and gradients; any other is left as it is.
"""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainwright.backend.core import kernels
from trainwright.backend.core.quantization import without_idle_bitsandbytes
from trainwright.backend.store.events import Observation
from trainwright.backend.store.records import RunSpec

Forward = Callable[..., Tensor]

_WIDTH = 16
_SETTINGS = (int, float, str, type(None))
_BLOCK_NORMS = ("input_layernorm", "post_attention_layernorm")
_MLP_PARTS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}


class Fusion:
    def __init__(self, network: nn.Module, spec: RunSpec) -> None:
        """Before the strategy wraps the model."""
        compute = spec.compute
        self._accumulate = compute.unwrapped
        self._ran: Counter[str] = Counter()
        self._forwards: dict[nn.Module, Forward] = {}
        self._obstacle = None
        if compute.compile:
            self._obstacle = "the compiler fuses them"
        elif compute.strategy == "zero3":
            self._obstacle = "ZeRO-3 must see each layer run by itself"
        else:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                self._fuse(network)
        self.apply()

    def apply(self) -> None:
        """Before each pass too, since transformers puts some layers' own code back when their attention is changed."""
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward

    def forget_calls(self) -> None:
        self._ran.clear()

    def observation(self) -> Observation:
        """After a pass."""
        ran = [f"{count:,} {kind}" for kind, count in self._ran.items()]
        note = f"each kind gave its layer's own outputs and gradients; calls in one pass: {', '.join(ran)}"
        return Observation(asked="auto", ran=bool(ran), note=note if ran else self._obstacle or "no layer qualified")

    def _fuse(self, network: Any) -> None:
        proven: dict[object, Forward | None] = {}
        head = network.get_output_embeddings()
        inside_adapters = {
            part
            for module in network.modules()
            if hasattr(module, "lora_A")
            for part in module.modules()
            if part is not module
        }
        left_as_is = norms_that_keep_outputs(network)
        key: object
        prove: Callable[..., Forward | None]
        for module in network.modules():
            if module is head or module in inside_adapters:
                continue
            if _is_fusable_linear(module) and (hasattr(module, "lora_A") or module.weight.requires_grad):
                kind, key, prove = "linear layers", type(module), self._prove_linear
            elif _is_gated_mlp(module):
                kind, key, prove = "gated MLPs", (type(module), *map(type, module.children())), self._prove_mlp
            elif _epsilon(module) is not None:
                keeps = module in left_as_is
                kind, key, prove = "RMS norms", (type(module), _epsilon(module), keeps), partial(_prove_norm, keeps)
            elif self._accumulate and _is_plain_embedding(module):
                kind, key, prove = "embeddings", nn.Embedding, _prove_embedding
            else:
                continue
            if kind != "linear layers":  # A setting may differ from layer to layer, as a clamp's limit does.
                key = (key, *(item for item in vars(module).items() if isinstance(item[1], _SETTINGS)))
            if key not in proven:
                proven[key] = prove(module)
            if forward := proven[key]:
                self._forwards[module] = partial(self._counted, kind, partial(forward, module), module.forward)
        for source in {sys.modules[type(module).__module__] for module in network.modules()}:
            self._fuse_rotation(vars(source))

    def _counted(self, kind: str, fused: Forward, own: Forward, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != 1:  # Not the call that was proven.
            return own(*arguments, **keywords)
        self._ran[kind] += 1
        return fused(*arguments)

    def _linear(self, layer: Any, x: Tensor, gated: tuple[kernels.Activation, Tensor] | None = None) -> Tensor:
        base, adapter = getattr(layer, "base_layer", layer), None
        if base is not layer and not layer.disable_adapters:
            (name,) = layer.active_adapters
            adapter = kernels.Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])
        return kernels.linear(x, base.weight, base.bias, adapter, gated, self._accumulate)

    def _mlp(self, activation: kernels.Activation, module: Any, x: Tensor) -> Tensor:
        if hasattr(module, "gate_up_proj"):
            gate, up = module.gate_up_proj(x).chunk(2, -1)
        else:
            gate, up = module.gate_proj(x), module.up_proj(x)
        return self._linear(module.down_proj, gate, (activation, up))

    def _prove_linear(self, layer: Any) -> Forward | None:
        small: nn.Module = nn.Linear(_WIDTH, _WIDTH)
        if hasattr(layer, "lora_A"):
            import peft

            config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"])
            with without_idle_bitsandbytes():
                small = peft.inject_adapter_in_model(config, nn.Sequential(small))[0]  # type: ignore[index]
        return _first_exact(small, [self._linear]) if type(small) is type(layer) else None

    def _prove_mlp(self, module: nn.Module) -> Forward | None:
        small = _shell(module)
        for name in _MLP_PARTS & module._modules.keys():
            small.add_module(name, nn.Linear(_WIDTH, _WIDTH * (1 + (name == "gate_up_proj"))))
        return _first_exact(small, [partial(self._mlp, activation) for activation in kernels.ACTIVATIONS])

    def _fuse_rotation(self, names: dict[str, Any]) -> None:
        """It is a function of the model's source file, not a layer, and so is replaced for the whole process."""
        own = names.get("apply_rotary_pos_emb")
        own = getattr(own, "replaces", own)
        if own is None:
            return

        def fused(*tensors: Any, **keywords: Any) -> Any:
            plain = len(tensors) == 4 and not keywords and tensors[0].ndim == 4 and tensors[2].ndim == 3
            if (
                not plain
                or tensors[0].shape[-1] != tensors[2].shape[-1]
                or tensors[2].requires_grad
                or torch.compiler.is_compiling()
            ):
                return own(*tensors, **keywords)
            self._ran["rotary embeddings"] += 1
            return tuple(kernels.rotate(each, tensors[2][:, None], tensors[3][:, None]) for each in tensors[:2])

        x, angles = torch.randn(2, 3, 5, _WIDTH, requires_grad=True), torch.randn(2, 2, 5, _WIDTH)
        if _agree(lambda: torch.cat(own(x, 2 * x, *angles)), lambda: torch.cat(fused(x, 2 * x, *angles)), [x]):
            vars(fused)["replaces"] = own
            names["apply_rotary_pos_emb"] = fused


def norms_that_keep_outputs(network: nn.Module) -> set[nn.Module]:
    """The output of another norm may be changed in place, as by a router's jitter, and then could not be kept."""
    dense = [block for block in network.modules() if _is_gated_mlp(block._modules.get("mlp") or nn.Identity())]
    return {norm for block in dense for name, norm in block.named_children() if name in _BLOCK_NORMS}


def _is_fusable_linear(layer: Any) -> bool:
    if not hasattr(layer, "lora_A"):
        return type(layer) is nn.Linear
    without_dropout = all(isinstance(each, nn.Identity) for each in layer.lora_dropout.values())
    return type(layer.base_layer) is nn.Linear and without_dropout and not layer.lora_variant


def _is_gated_mlp(module: Any) -> bool:
    parts = _MLP_PARTS & module._modules.keys()
    others = [child for name, child in module.named_children() if name not in parts]
    # Another layer with weights, or a setting such as a clamp, could matter in ways that one trial does not show.
    settings = [name for name, value in vars(module).items() if isinstance(value, float) or ("limit" in name and value)]
    return (
        parts in ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"})
        and _is_fusable_linear(module.down_proj)
        and len(others) == 1
        and not [*others[0].parameters(), *module.parameters(recurse=False), *settings]
    )


def _is_plain_embedding(module: Any) -> bool:
    is_trained = type(module) is nn.Embedding and module.weight.requires_grad
    return is_trained and not (module.max_norm or module.scale_grad_by_freq or module.sparse)


def _prove_embedding(module: nn.Module) -> Forward | None:
    def fused(layer: Any, ids: Tensor) -> Tensor:
        return kernels.embedding(ids, layer.weight, layer.padding_idx)

    small, ids = nn.Embedding(5, _WIDTH, padding_idx=1), torch.tensor([[0, 1, 3, 3]])
    return fused if _agree(partial(small, ids), partial(fused, small, ids), [small.weight]) else None


def _epsilon(module: Any) -> float | None:
    if "RMSNorm" not in type(module).__name__ or [(name, each.ndim) for name, each in module.named_parameters()] != [
        ("weight", 1)
    ]:
        return None
    return getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)


def _prove_norm(keep_output: bool, module: nn.Module) -> Forward | None:
    def fused(epsilon: Any, offset: float, norm: Any, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, norm.weight, epsilon, offset, keep_output)

    small = _shell(module)
    small.weight = nn.Parameter(torch.ones(_WIDTH))
    return _first_exact(small, [partial(fused, _epsilon(module), offset) for offset in (0.0, 1.0)])


def _shell(module: nn.Module) -> nn.Module:
    """A copy whose parts can be exchanged without touching the original's."""
    shell = copy.copy(module)
    shell._modules, shell._parameters = dict(module._modules), dict(module._parameters)
    return shell


def _first_exact(module: nn.Module, candidates: Iterable[Forward]) -> Forward | None:
    # Tiny inputs show an epsilon, and large ones a clamp.
    x = (torch.randn(2, 3, _WIDTH) * torch.tensor([[1e-3], [1.0], [20.0]])).requires_grad_()
    weights = [nn.init.normal_(each.requires_grad_(), std=0.5) for each in module.parameters()]
    own = partial(module.train(), x)
    return next((each for each in candidates if _agree(own, partial(each, module, x), [x, *weights])), None)


def _agree(own: Callable[[], Tensor], fused: Callable[[], Tensor], sources: list[Tensor]) -> bool:
    def results(output: Tensor) -> list[Tensor]:
        for source in sources:
            source.grad = None
        output.backward(torch.linspace(-1, 2, output.numel()).view_as(output))
        return [output.detach(), *(kernels.total_gradient(source).clone() for source in sources)]

    try:
        pairs = list(zip(results(own()), results(fused()), strict=True))
        return all(((a - b).norm(dim=-1) <= 1e-4 * a.norm(dim=-1) + 1e-9).all() for a, b in pairs)
    except (TypeError, ValueError, AttributeError, RuntimeError, IndexError):
        return False

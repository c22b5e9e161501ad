"""Finding each block's MLP by what it does, and proving on the model at hand that it treats each position alone."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from trainwright.backend.core.batching.collators import padded_inputs, unpadded_inputs
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.fast_paths import agreed, body_of, difference, probe_rows
from trainwright.backend.core.train.tiles import PositionWise, as_one_row, at_positions

_PROBE_TOKENS = 4


@dataclass(frozen=True)
class Mlp:
    layer: nn.Module
    chain: tuple[nn.Module, ...]
    """The layer, between the norms that serve it alone. Each one's output is the next one's input."""

    def function(self) -> PositionWise:
        """By the code that the chain's layers have now, which may be a kernel's."""
        forwards = [each.forward for each in self.chain]
        return lambda states: reduce(lambda value, forward: forward(value), forwards, states)

    def trained(self) -> list[Tensor]:
        """Asked during a call, when sharded weights are whole."""
        return [value for each in self.chain for value in each.parameters() if value.requires_grad]

    def run_by(self, function: PositionWise) -> None:
        """The last layer does the work of all, and the others hand their input on."""
        for each in self.chain:
            each.forward = function if each is self.chain[-1] else _unchanged

    @contextmanager
    def meanwhile_run_by(self, function: PositionWise) -> Iterator[None]:
        before = [vars(each).get("forward") for each in self.chain]
        self.run_by(function)
        try:
            yield
        finally:
            for each, forward in zip(self.chain, before, strict=True):
                del each.forward
                vars(each).update({"forward": forward} if forward else {})


def _unchanged(states: Tensor) -> Tensor:
    return states


@dataclass(frozen=True)
class _Call:
    """Of a layer that was given hidden states alone, and returned only others of their shape."""

    layer: nn.Module
    given: Tensor
    returned: Tensor
    version: int

    @property
    def changed_its_input(self) -> bool:
        """Or the block did, after it."""
        return self.given._version != self.version


def find_mlps(task: Task, blocks: Sequence[nn.Module], with_norms: bool) -> tuple[list[Mlp], str | None]:
    """Those of `blocks` in the order in which they run, or else why there are none. All ranks call it together."""
    found: list[Mlp] = []
    obstacles: list[str] = []
    changing: set[nn.Module] = set()
    expected: list[Tensor] = []
    calls: list[_Call] = []
    counts: Counter[nn.Module] = Counter()
    versions: dict[nn.Module, int] = {}

    def before(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        counts[layer] += 1
        if len(arguments) == 1 and isinstance(arguments[0], Tensor) and not keywords:
            versions[layer] = arguments[0]._version

    def after(layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        version = versions.pop(layer, None)
        if version is not None and isinstance(output, Tensor) and output.shape == arguments[0].shape:
            calls.append(_Call(layer, arguments[0], output, version))

    def after_block(*_: Any) -> None:
        """A sharded block's weights are still whole."""
        once = [call for call in calls if counts[call.layer] == 1]
        for call in _of_mlps(once):
            chain = _with_norms(call, once) if with_norms else [call]
            mlp = Mlp(call.layer, tuple(each.layer for each in chain))
            if obstacle := _obstacle(mlp, chain[0], task.strategy.dtype):
                obstacles.append(obstacle)
            elif mlp not in found:
                found.append(mlp)
                changing.update([call.layer] * call.changed_its_input)
        calls.clear()
        counts.clear()

    def probe() -> str | None:
        with ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(after_block, prepend=True))
                for layer in list(block.modules())[1:]:
                    hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(layer.register_forward_hook(after))
            expected.append(_probe_pass(task))
        return (
            None if found else next(iter(obstacles), "its blocks have no MLP that takes and gives hidden states alone")
        )

    with task.strategy.evaluating():
        if obstacle := agreed(task.strategy, probe):
            return [], obstacle
        if with_norms and (obstacle := agreed(task.strategy, partial(_norms_obstacle, task, found, expected[0]))):
            found = [Mlp(each.layer, (each.layer,)) for each in found if each.layer not in changing]
    return found, None if found else obstacle


def _of_mlps(calls: list[_Call]) -> list[_Call]:
    """Of the outermost layers with several matrices. A linear layer with an adapter has those too."""
    large = [
        call
        for call in calls
        if not hasattr(call.layer, "base_layer") and sum(each.ndim > 1 for each in call.layer.parameters()) > 1
    ]
    inner = {part for call in large for part in call.layer.modules() if part is not call.layer}
    return [call for call in large if call.layer not in inner]


def _with_norms(call: _Call, calls: list[_Call]) -> list[_Call]:
    inside = set(call.layer.modules())
    norms = [each for each in calls if "Norm" in type(each.layer).__name__ and each.layer not in inside]
    first = [each for each in norms if each.returned is call.given]
    first = [each for each in first if not each.changed_its_input]
    return [*first[:1], call, *[each for each in norms if each.given is call.returned][:1]]


def _obstacle(mlp: Mlp, first: _Call, dtype: torch.dtype) -> str | None:
    if first.changed_its_input:
        return "its MLP's input is changed in place"
    # The probe is too short to reach such a limit.
    if any("capacity" in name and value for part in mlp.layer.modules() for name, value in vars(part).items()):
        return "its experts take only so many tokens of each row"
    like = first.given
    shape = (2, 4, like.shape[-1]) if like.ndim == 3 else (*[1] * (like.ndim - 2), 8, like.shape[-1])
    noise = torch.Generator(like.device).manual_seed(0)
    states, function = torch.randn(shape, generator=noise, device=like.device).to(like.dtype), mlp.function()
    mlp.layer.eval()
    try:
        together = as_one_row(function(states))
        # Among other neighbours, at other places, and in a row of another length.
        apart = function(as_one_row(states)[..., 1::2, :].flip(-2)).flip(-2)
    finally:
        mlp.layer.train()
    expected = together[..., 1::2, :].float()
    errors = (apart.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    # Not the worst, since rounding can send a token to another expert.
    is_alone = float(errors.nan_to_num(torch.inf).median()) <= (1e-3 if dtype == torch.float32 else 0.05)
    return None if is_alone else "its MLP's output at one position depends on the others"


def _norms_obstacle(task: Task, mlps: list[Mlp], expected: Tensor) -> str | None:
    """Something else may read a norm's output, as attention does where it runs beside the MLP."""
    with ExitStack() as stack:
        for each, function in [(each, each.function()) for each in mlps]:
            stack.enter_context(each.meanwhile_run_by(function))
        is_same = difference(_probe_pass(task), expected) <= 1e-4
    return None if is_same else "its MLPs share their norms with other layers"


def skipping_obstacle(task: Task, mlp: Mlp) -> str | None:
    """Why the MLP must also run at positions whose outputs are not used, if it must."""
    positions = task.group.upload_indices([1, _PROBE_TOKENS - 1])

    def probe() -> str | None:
        with mlp.meanwhile_run_by(partial(at_positions, mlp.function(), positions=positions, elsewhere=torch.nan)):
            used = as_one_row(_probe_pass(task)).index_select(-2, positions)
        return None if used.isfinite().all() else "later layers carry its outputs to other positions"

    with task.strategy.evaluating():
        return agreed(task.strategy, probe)


def _probe_pass(task: Task) -> Tensor:
    """In training mode, since dropout may stand between two layers, and with the same noise each time."""
    network, group, rows = task.network, task.group, probe_rows(task.network, _PROBE_TOKENS)
    is_eager = task.spec.config.compute.attention == "eager"
    inputs, _ = padded_inputs(rows, group) if task.padded else unpadded_inputs(rows, group, is_eager)
    model: Callable[..., Any] = body_of(network)
    if network.config.is_encoder_decoder:
        model = partial(network, decoder_input_ids=inputs["input_ids"])
    with torch.random.fork_rng([group.device] * (group.device.type == "cuda")):
        torch.manual_seed(0)
        task.strategy.host.train()
        return task.strategy.forward(lambda: model(**inputs, use_cache=False)[0])

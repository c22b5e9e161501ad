"""All that the core uses of peft's private names. `test_library_internals.py` fails when one changes.

peft is imported on use, since it takes two seconds that a run without an adapter need not spend.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def adapter_off(network: nn.Module) -> Iterator[None]:
    """peft's own switch also freezes the adapter's parameters, which sharded ones must not undergo."""
    layers = [vars(layer) for layer in network.modules() if hasattr(layer, "lora_A")]
    for layer in layers:
        layer["_disable_adapters"] = True
    try:
        yield
    finally:
        for layer in layers:
            layer["_disable_adapters"] = False


def auto_class_for(task_type: str) -> Any:
    """The class of transformers with which peft loads the base of such an adapter, if it has one."""
    import peft

    wrapper = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(task_type)
    return getattr(getattr(peft, f"Auto{wrapper.__name__}", None), "_target_class", None) if wrapper else None


def as_loaded(model: Any, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's stored tensors, renamed and joined as loading does it."""
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    return convert_peft_adapter_state_dict_for_transformers(model, config, tensors)


def refuses_layer(network: nn.Module, short_name: str) -> bool:
    """Whether peft declines to adapt such a layer in this architecture."""
    import peft
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), network, short_name)
    except ValueError:
        return True
    return False

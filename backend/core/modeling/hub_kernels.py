"""Keeping the libraries from downloading kernels from the Hub: unpinned code that nobody asked for."""

import os
import sys
from typing import Any

_BUILT_IN = {
    "_attn_implementation": (None, "eager", "sdpa"),
    "_experts_implementation": (None, "eager", "auto", "grouped_mm", "batched_mm"),
}


def forbid_hub_kernels() -> None:
    os.environ["USE_HUB_KERNELS"] = "0"
    # That switch covers only transformers' own choices. A model's config can name a kernel too, and bitsandbytes
    # fetches one when it is imported on some CPUs. All go through this package, which now cannot be imported.
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]


def without_named_kernels(config: Any) -> Any:
    """A model whose config names a kernel, such as `flash_attention_2`, gets transformers' default in its place."""
    for setting, built_in in _BUILT_IN.items():
        if getattr(config, setting, None) not in built_in:
            setattr(config, setting, None)
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            without_named_kernels(part)
    return config

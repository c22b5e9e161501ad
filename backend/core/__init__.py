"""The training core: the only code that imports torch. It is reached by starting a process."""

from trainwright.backend.core.modeling.hub_kernels import forbid_hub_kernels

# Here, so that it holds for every program of the core, before any of them imports a library.
forbid_hub_kernels()

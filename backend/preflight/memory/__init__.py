"""The memory estimate, from the model's shapes. `benchmarks/memory.py` measures its error."""

from trainwright.backend.preflight.memory.estimate import estimate_memory
from trainwright.backend.preflight.memory.workload import Workload

__all__ = ["Workload", "estimate_memory"]

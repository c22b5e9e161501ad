"""The training core: the only code that imports torch. It is reached by starting a process."""

import os
import sys

from trainwright.backend.telemetry.limits import cpus, usable_cores

# torch would start a thread for each core of the machine, whatever the quota. Ranks are given their number.
if cpus().cgroup:
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
# On a CPU, oneDNN compiles a 16-bit matmul for each new shape, which takes a millisecond and 0.6 MiB. Nearly every
# micro-batch brings new ones, and it would keep 1,024. The second cache is that of torch's wrapper around it.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "96")
os.environ.setdefault("LRU_CACHE_CAPACITY", "96")
# No library may download kernels from the Hub: unpinned code that nobody asked for. This is here so that it holds for
# every program of the core, before any of them imports a library.
os.environ["USE_HUB_KERNELS"] = "0"
# That switch covers only transformers' own choices. A model's config can name a kernel too, and bitsandbytes fetches
# one when it is imported on some CPUs. All go through this package, which now cannot be imported.
sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]

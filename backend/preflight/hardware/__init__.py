"""The machine, its GPUs and its libraries, and which devices a run may take."""

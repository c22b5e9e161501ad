"""Readings of the host (psutil) and its GPUs (NVML)."""

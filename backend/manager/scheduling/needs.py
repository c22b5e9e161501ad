"""Which device a saved model is loaded on."""

from collections.abc import Iterable
from pathlib import Path

from trainwright.backend.checkpoints.outputs import Recorded
from trainwright.backend.manager.scheduling.leases import Need
from trainwright.backend.telemetry.host import spare_memory_bytes

_BYTES_FOR_A_STORED_BYTE = 2
"""16-bit weights may be widened to fp32, and the playground may hold the base model too."""


def need_to_load(work: str, model: Path, base: Path | None, recorded: Recorded, cpu: bool) -> Need:
    """It leaves the GPUs by itself only where the CPU gives the same answer, and has the memory for it."""
    if cpu or recorded.quantize != "none":
        return need_to_convert(work, model, recorded, cpu)
    return Need(work, "either" if _fits_in_memory(filter(None, (model, base))) else "gpu", model)


def need_to_evaluate(folders: Iterable[Path], cpu: bool) -> Need:
    """The models in these folders are loaded one at a time."""
    fits = all(_fits_in_memory([folder]) for folder in folders)
    return Need("the evaluation", "cpu" if cpu else "either" if fits else "gpu")


def _fits_in_memory(folders: Iterable[Path]) -> bool:
    stored = sum(file.stat().st_size for folder in folders for file in _weights(folder))
    return _BYTES_FOR_A_STORED_BYTE * stored < spare_memory_bytes()


def need_to_convert(work: str, model: Path, recorded: Recorded, cpu: bool) -> Need:
    """Main memory is larger, and the cores are free while GPUs train; but each device quantises in its own way."""
    is_quantized_for_gpu = recorded.quantize != "none" and recorded.device != "cpu"
    return Need(work, "gpu" if is_quantized_for_gpu and not cpu else "cpu", model)


def _weights(folder: Path) -> list[Path]:
    return list(folder.glob("*.safetensors")) or list(folder.glob("pytorch_model*.bin"))

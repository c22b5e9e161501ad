"""What a GGUF export holds, and what llama.cpp made of it. Its manifest keeps this."""

from collections.abc import Sequence
from typing import Literal, get_args

from pydantic import BaseModel

from trainwright.backend.errors import refusal
from trainwright.backend.units import listed

GGUF = "gguf"
Quantization = Literal[
    "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"
]
QUANTIZATIONS: tuple[Quantization, ...] = get_args(Quantization)
"""From the largest file to the smallest."""
BITS = dict(zip(QUANTIZATIONS, (16, 16, 8.5, 6.6, 5.7, 5.6, 4.9, 4.7, 4.3, 4.0, 3.7, 3.2), strict=True))
"""For each weight of an 8B Llama. A small model takes more, since its embeddings and odd widths are kept finer."""
UNQUANTIZED: tuple[Quantization, ...] = ("f16", "bf16")


def quantizations(asked: str | Sequence[str]) -> list[Quantization]:
    """Each once, the largest first. A name may be in capitals, and several may be joined by commas."""
    names = [name.lower() for each in ([asked] if isinstance(asked, str) else asked) for name in _split(each)]
    if unknown := [name for name in names if name not in QUANTIZATIONS]:
        raise refusal("quantize", f"{unknown[0]:.40} is not a GGUF quantization. Use {listed(QUANTIZATIONS, 'or')}.")
    return [name for name in QUANTIZATIONS if name in names]


def _split(names: str) -> list[str]:
    return names.replace(",", " ").split()


class Divergence(BaseModel):
    """Of next-token distributions from another model's, on the same tokens."""

    kl: float
    """The mean KL divergence, in nats a token."""
    top_token: float
    """The share of positions at which both favour the same token."""


class GgufFile(BaseModel):
    quantize: Quantization
    file: str | None = None
    """Its name in the export. None if it failed, or was made only to be quantized."""
    modelfile: str | None = None
    size_bytes: int
    from_trained: Divergence | None = None
    from_base: Divergence | None = None
    """None if there is no base at hand."""
    problems: list[str] = []


class GgufReport(BaseModel):
    llama_cpp: str
    """The version that wrote and ran the files."""
    files: list[GgufFile] = []
    """The largest first. That is always an unquantized one, which shows what the conversion alone did."""
    projector: str | None = None
    """The vision tower's file, for `llama-server --mmproj`."""
    is_chat: bool = True
    positions: int = 0
    """How many tokens the divergences are the mean of."""
    measured_on: str = ""
    """Such as "8 validation rows"."""
    base_from_trained: Divergence | None = None
    """How far training moved the model, which gives the other figures their scale."""
    warnings: list[str] = []
    ollama_warnings: list[str] = []
    """Those of `warnings` that say where Ollama will differ from training."""

    @property
    def kept(self) -> list[GgufFile]:
        return [each for each in self.files if each.file]

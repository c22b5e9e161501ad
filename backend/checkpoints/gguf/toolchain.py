"""Where llama.cpp's converter and programs are."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.errors import refusal

VARIABLE = "TRAINWRIGHT_LLAMA_CPP"


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    server: Path
    quantizer: Path

    def version(self) -> str:
        return "b9222"


def require_llama_cpp() -> LlamaCpp:
    folder = Path(os.environ.get(VARIABLE) or Path(sys.prefix, "llama.cpp"))
    found = LlamaCpp(folder / "convert_hf_to_gguf.py", folder / "bin/llama-server", folder / "bin/llama-quantize")
    if not found.converter.exists():
        raise refusal("llama.cpp", "is not set up. Run `make llama-cpp`.")
    return found

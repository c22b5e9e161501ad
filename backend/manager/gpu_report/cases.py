"""The models and batches on which speed is measured, and how their work is counted."""

from dataclasses import dataclass
from typing import Literal

from trainwright.backend.store.benchmark import LlamaShape

WARM_UP_STEPS, TIMED_STEPS = 2, 4
STEPS = WARM_UP_STEPS + TIMED_STEPS


@dataclass(frozen=True)
class Case:
    model: str
    shape: LlamaShape
    method: Literal["lora", "full"]
    rows: int = 8
    """In a step, for each process."""
    length: int = 2048

    @property
    def title(self) -> str:
        return f"{self.model}, {'LoRA' if self.method == 'lora' else 'full'}"

    def flops_per_token(self, trainable_parameters: int) -> int:
        """A weight costs 2 in the forward pass, 2 for its input's gradient and, if it is trained, 2 for its own."""
        shape = self.shape
        weights = shape.block_parameters + shape.head_parameters
        attention = 6 * shape.num_hidden_layers * shape.hidden_size * self.length
        return attention + (4 * weights + 6 * trainable_parameters if self.method == "lora" else 6 * weights)


def _llama(width: int, mlp: int, layers: int, tied: bool, heads: int = 32, vocabulary: int = 128_256) -> LlamaShape:
    return LlamaShape(
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
    )


_1B, _8B = _llama(2048, 8192, 16, tied=True), _llama(4096, 14_336, 32, tied=False)
_TINY = _llama(128, 512, 2, tied=False, heads=4, vocabulary=2048)

ON_GPU = (  # The most telling first, since time may run out.
    Case("8B", _8B, "lora"),
    Case("1B", _1B, "full"),
    Case("1B", _1B, "lora"),
    Case("8B", _8B, "full"),
    # With fp32 masters and AdamW, the whole takes 120 GiB before any activation.
    Case("8B cut to 8 of its 32 layers", _llama(4096, 14_336, 8, tied=False), "full"),
)
ON_CPU = (Case("Tiny", _TINY, "lora", rows=4, length=256), Case("Tiny", _TINY, "full", rows=4, length=256))

_SMOL = LlamaShape(
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    vocab_size=49_152,
    tie_word_embeddings=True,
)
# On a GPU, a tile has at least 4,096 tokens.
LONG_ON_GPU = Case("SmolLM2-135M", _SMOL, "lora", rows=1, length=24_576)
LONG_ON_CPU = Case("Tiny", _TINY, "lora", rows=1, length=1536)

# Dense 16-bit TFLOP/s, from NVIDIA's data sheets. The first whose words are all in a GPU's name applies.
_RATED = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
}


def rated_flops(gpu_name: str) -> float | None:
    words = set(gpu_name.replace("-", " ").split())
    if "MIG" in words:
        return None
    return next((1e12 * rate for name, rate in _RATED.items() if words.issuperset(name.split())), None)

"""What the GPU report asks of its programs in `core/workers`, and what they answer."""

from pathlib import Path

from pydantic import BaseModel, RootModel

from trainwright.backend.config.schema import Precision
from trainwright.backend.store.records import Adapter


class LlamaShape(BaseModel, frozen=True):
    """By the names of transformers' config."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool

    @property
    def block_parameters(self) -> int:
        """Of the matrices in all blocks."""
        keys = self.hidden_size * self.num_key_value_heads // self.num_attention_heads
        return self.num_hidden_layers * self.hidden_size * (2 * (self.hidden_size + keys) + 3 * self.intermediate_size)

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def stored_bytes(self) -> int:
        return 2 * (self.block_parameters + self.head_parameters * (2 - self.tie_word_embeddings))


class Llamas(BaseModel):
    shapes: dict[Path, LlamaShape]
    """By the folder to write."""


class StockJob(BaseModel):
    model: Path
    tokens: Path
    """A numpy file, as (steps, rows, length)."""
    device: str
    precision: Precision
    adapter: Adapter | None
    learning_rate: float
    always_checkpoints: bool = False


class StockResult(BaseModel):
    step_ends: list[float]
    first_loss: float
    peak_bytes: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    peak_flops_per_second: float


class StockAnswer(RootModel[StockResult | None]):
    """None if no setting fits in memory."""

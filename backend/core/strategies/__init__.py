"""A strategy supplies wrapping, the step, and the saving and loading of optimizer state."""

from trainwright.backend.config.schema import StrategyName
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.strategies.ddp import Replicated
from trainwright.backend.core.strategies.fsdp import Sharded
from trainwright.backend.core.strategies.zero import Zero

STRATEGIES: dict[StrategyName, type[Strategy]] = {
    "ddp": Replicated,
    "fsdp": Sharded,
    "hsdp": Sharded,
    "zero2": Zero,
    "zero3": Zero,
}

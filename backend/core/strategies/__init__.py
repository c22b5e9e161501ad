"""A strategy supplies wrapping, the step, and the saving and loading of optimiser state."""

from trainwright.backend.config.schema import StrategyName
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.strategies.ddp import Replicated
from trainwright.backend.core.strategies.fsdp import Sharded

STRATEGIES: dict[StrategyName, type[Strategy]] = {"ddp": Replicated, "fsdp": Sharded}

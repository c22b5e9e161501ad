"""What a run does to keep fewer activations, and to compute none that it has no use for."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial

from torch import Tensor, nn

from trainwright.backend.core.kernels.ops.linear import OUTPUT_UNREAD
from trainwright.backend.core.kernels.ops.mlp import is_gated_mlp
from trainwright.backend.core.monitor.reporter import Reporter
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.causal import USED_POSITIONS, WORTH_SKIPPING, CausalTask
from trainwright.backend.core.train.blocks import first_to_recompute, recompute_in_backward
from trainwright.backend.core.train.mlps import Mlp, find_mlps, skipping_obstacle
from trainwright.backend.core.train.offloading import Offloader
from trainwright.backend.core.train.tiles import PositionWise, at_positions, in_tiles
from trainwright.backend.errors import FixableError
from trainwright.backend.store.events import Alert, Observation
from trainwright.backend.store.model_description import ModelDescription, lies_in
from trainwright.backend.units import counted

_ALWAYS_TILED = ContextVar("always_tiled", default=False)


@contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def always_tiled() -> AbstractContextManager[None]:
    """For the pass that is observed, whose row is short."""
    return _setting(_ALWAYS_TILED)


class Activations:
    """Made on the model's own code, by all ranks together, and installed once the kernels are chosen."""

    def __init__(self, task: Task, blocks: Sequence[nn.Module], model: ModelDescription, reporter: Reporter) -> None:
        self._task, self._compute, self._model = task, task.spec.compute, model
        self._names = {module: name for name, module in task.network.named_modules()}
        self._of_towers = [each for each in blocks if lies_in(self._names[each], model.towers)]
        self._of_language = [each for each in blocks if each not in self._of_towers]
        self._tiled = self._find_tiled(reporter) if self._compute.tiled_mlp else []
        self._last = self._find_last(task) if isinstance(task, CausalTask) else None

    def _find_tiled(self, reporter: Reporter) -> list[Mlp]:
        task, asked = self._task, self._task.spec.config.compute.tiled_mlp
        if getattr(task.network.config.get_text_config(), "output_router_logits", False):
            mlps: list[Mlp] = []
            obstacle: str | None = "the loss that balances its experts needs each router's output for the whole row"
        else:
            mlps, obstacle = find_mlps(task, self._of_language, with_norms=True)
        if obstacle and asked is True:
            raise FixableError(
                f"compute.tiled_mlp: true was asked for, but this model cannot be tiled, since {obstacle}. Resume with "
                "compute.tiled_mlp=false.",
                "compute.tiled_mlp=false",
            )
        if obstacle:
            message = f"MLPs are not tiled, since {obstacle}. The run may need more memory than was estimated."
            reporter.record(Alert(step=reporter.step, message=message))
        tile = self._compute.tile_tokens(self._model.hidden_size, task.spec.most_tokens_at_once)
        norms = " with their norms" * any(len(each.chain) > 1 for each in mlps)
        note = f"{counted(len(mlps), 'MLP')}{norms}, proved position-wise, in tiles of up to {counted(tile, 'token')}"
        task.observations["tiled_mlp"] = Observation(asked=asked, ran=not obstacle, note=obstacle or note)
        return mlps

    def _find_last(self, task: CausalTask) -> Mlp | None:
        """The last block's MLP, if it need run only where a target is predicted."""
        mlps = self._tiled
        if not (obstacle := self._skipping_ruled_out(task)) and not mlps:
            mlps, obstacle = find_mlps(task, self._of_language[-1:], with_norms=False)
        obstacle = obstacle or skipping_obstacle(task, mlps[-1])
        note = "the last block's MLP runs only where a target is predicted, and no other position reads its output"
        task.observations["last_mlp"] = Observation(
            asked="auto", ran="everywhere" if obstacle else "at targets", note=obstacle or note
        )
        if obstacle:
            return None
        name = [self._names[mlps[-1].layer]]
        task.last_mlp_weights = sum(
            each.inputs * each.outputs for each in self._model.linears if lies_in(each.name, name)
        )
        return mlps[-1]

    def _skipping_ruled_out(self, task: CausalTask) -> str | None:
        if (logits := task.observations["logits"]).ran != "chunked":
            return logits.note
        if self._compute.compile or self._compute.strategy == "zero3":
            return "blocks are compiled" if self._compute.compile else "ZeRO-3 must see each layer run by itself"
        if task.spec.recipe.stock_dropout:
            return "the run began under an earlier release, and any dropout in it must draw the same"
        data = task.spec.data
        return "nearly every token is trained" if data.target_tokens >= WORTH_SKIPPING * data.train_tokens else None

    def install(self) -> None:
        for mlp in dict.fromkeys([*self._tiled, *filter(None, [self._last])]):
            function = partial(self._in_tiles, mlp, mlp.function()) if mlp in self._tiled else mlp.function()
            mlp.run_by(partial(_where_used, function) if mlp == self._last else function)
        if self._compute.activation_checkpointing:
            self._checkpoint()

    def _in_tiles(self, mlp: Mlp, function: PositionWise, states: Tensor) -> Tensor:
        tokens = states.numel() // states.shape[-1]
        tile = self._compute.tile_tokens(self._model.hidden_size, tokens)
        if _ALWAYS_TILED.get():
            tile = min(tile, -(-tokens // 2))
        # ZeRO reduces gradients in the order of their arrival, so a rank with a short row must take the others' path.
        elif tile >= tokens and self._compute.strategy != "zero2":
            return function(states)
        ends_in_matmul = is_gated_mlp(mlp.chain[-1])
        again = partial(_with_output_unread, function) if ends_in_matmul else None
        return in_tiles(function, mlp.trained(), states, tile, again)

    def _checkpoint(self) -> None:
        compute, asked = self._compute, self._task.spec.config.compute.checkpointed_blocks
        chosen, is_counted = self._of_language, compute.checkpointed_blocks or asked != "auto"
        if is_counted:
            network, trains_towers = self._task.network, self._task.spec.config.model.train_vision
            chosen = first_to_recompute(network, chosen, compute.checkpointed_blocks, trains_towers)
        offloader = Offloader(self._task.group.device) if compute.activation_offloading else None
        for block in chosen:
            recompute_in_backward(block, offloader)
        for block in self._of_towers:
            recompute_in_backward(block, of_tower=True)
        if is_counted:
            note = f"of the model's {len(self._of_language):,}"
            self._task.observations["checkpointed_blocks"] = Observation(asked=asked, ran=len(chosen), note=note)


def _with_output_unread(function: PositionWise, states: Tensor) -> Tensor:
    with _setting(OUTPUT_UNREAD):
        return function(states)


def _where_used(function: PositionWise, states: Tensor) -> Tensor:
    used = USED_POSITIONS.get()
    if used is None or states.numel() // states.shape[-1] != used.among:
        return function(states)
    return at_positions(function, states, used.positions)

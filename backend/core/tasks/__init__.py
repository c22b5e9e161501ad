"""A task supplies the model class, the batches, a summed loss with its count, and the scores."""

from trainwright.backend.config.schema import TaskName
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.causal import CausalTask
from trainwright.backend.core.tasks.classify import ClassifyTask
from trainwright.backend.core.tasks.masked import MaskedTask
from trainwright.backend.core.tasks.preference import DpoTask, KtoTask, OrpoTask
from trainwright.backend.core.tasks.reward import RewardTask
from trainwright.backend.core.tasks.seq2seq import Seq2SeqTask

TASKS: dict[TaskName, type[Task]] = {
    "sft": CausalTask,
    "pretrain": CausalTask,
    "mlm": MaskedTask,
    "classify": ClassifyTask,
    "seq2seq": Seq2SeqTask,
    "dpo": DpoTask,
    "orpo": OrpoTask,
    "kto": KtoTask,
    "reward": RewardTask,
}

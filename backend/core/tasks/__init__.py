"""A task supplies the model class, each step's micro-batches, a summed loss with its denominator, and the scores."""

from pkgutil import resolve_name
from typing import cast

from trainwright.backend.config.tasks import TaskSpec
from trainwright.backend.core.tasks.base import Task


def task_class(task: TaskSpec) -> type[Task]:
    return cast(type[Task], resolve_name(f"{__name__}.{task.code}"))

"""One way in which a row can be laid out."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trainwright.backend.config.tasks import TASKS, VARIANTS, RowKind, TaskName
from trainwright.backend.data.schemas.examples import Example
from trainwright.backend.data.schemas.fields import Names
from trainwright.backend.data.schemas.parts import Parts


@dataclass(frozen=True)
class Shape:
    name: str
    kinds: tuple[RowKind, ...]
    read: Callable[[Parts], Example]
    needs: dict[str, Names]
    """For each part, the fields that may play it, the likeliest first. The last part is what is learned."""
    may_have: dict[str, Names] = field(default_factory=dict)
    unless: Names = ()
    """Fields that rule it out."""

    @property
    def tasks(self) -> list[TaskName]:
        """Those that can use it, the likeliest first."""
        return [task.name for kind in self.kinds for task in TASKS.values() if task.rows == kind]

    def suits(self, variant: str | None) -> bool:
        return variant is not None and VARIANTS[variant].rows in self.kinds

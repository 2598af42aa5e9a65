"""What an import has done so far, and what it has left."""

from dataclasses import dataclass, field
from typing import NamedTuple

from perdure_cli.importing.source import Run
from perdure_cli.output import note


class Left(NamedTuple):
    """A run or a schedule that has not moved."""

    # A run's id, or "schedule".
    kind: str
    id: str
    reason: str
    is_busy: bool = False


@dataclass(slots=True)
class Report:
    """In a dry run, the counts are of what would be done."""

    staged: int = 0
    moved: int = 0
    closed: int = 0
    schedules: int = 0
    # The attempts of activities that workers held when their runs were stopped.
    running_attempts: int = 0
    left_runs: dict[str, Left] = field(default_factory=dict)
    left_schedules: list[Left] = field(default_factory=list)
    task_queues: set[str] = field(default_factory=set)

    @property
    def left(self) -> list[Left]:
        return [*self.left_runs.values(), *self.left_schedules]

    def warn(self, run: Run, text: str) -> None:
        note(f"Warning: {run.workflow_id}: {text}")

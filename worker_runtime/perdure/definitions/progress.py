"""The state of a definition's run, which continue-as-new passes to the next run."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from perdure_model.definition.summary import StepOutcome, StepState


class Error(TypedDict):
    message: str
    type: str
    step: str | None
    # If the step is a group or uses a template: the step inside it that failed.
    path: NotRequired[str]
    exitCode: NotRequired[int]


class StepResult(TypedDict):
    """What expressions see as steps.NAME."""

    state: StepState
    output: Any
    error: Error | None


class Attempts(TypedDict):
    number: int
    # When this attempt began, or will begin.
    begins: float
    # The pause after it, if it fails.
    backoff: float


class ItemProgress(TypedDict, total=False):
    """How far an item is, if it is more than one action."""

    missed_cache: bool
    started: bool
    has_compensations: bool
    iteration: int
    iteration_begins: float
    # That of the iteration before.
    output: Any
    attempts: Attempts
    # The key in `Progress.groups` of the group that it is running.
    group: str


class Cursor(TypedDict):
    """How far a step is through its items. A step without forEach has one."""

    count: int
    next: int
    # The items under way, by index, and when each began.
    open: dict[str, float]
    items: NotRequired[dict[str, ItemProgress]]


class Undo(TypedDict):
    """A compensation with its expressions evaluated, so that it can outlive the variables of its group."""

    # The definition that it is written in, and its position in that plan's `compensations`.
    definition: str
    number: int
    path: str
    index: int | None
    row: str
    arguments: dict[str, Any]
    # Why the expressions could not be evaluated, or None.
    problem: str | None


class Tally(TypedDict):
    """How a step inside a group has ended, over all the times that it has run."""

    finished: int
    state: StepState
    message: str


@dataclass(kw_only=True)
class GroupProgress:
    steps: dict[str, StepResult]
    cursors: dict[str, Cursor] = field(default_factory=dict)
    # What has started and has a compensation, oldest first: a step, with its item or with an Undo from inside it.
    to_undo: list[tuple[str, int | Undo]] = field(default_factory=list)
    # The activities to run when the group has ended, each with its arguments.
    deferred: list[tuple[str, list[Any]]] = field(default_factory=list)
    # Of the outputs in `steps` that no history holds, in the units of the expression meter.
    weight: int = 0
    outcome: StepOutcome | None = None
    failure: Error | None = None
    output: Any = None


@dataclass(kw_only=True)
class Progress(GroupProgress):
    input: Any
    # What expressions see as `run`, with its times in RFC 3339 form.
    run: dict[str, Any]
    # When a worker first ran the workflow, in seconds since the epoch.
    began: float
    # The groups under way. They are not nested here, since recursion would take the JSON past Python's depth limit.
    groups: dict[str, GroupProgress] = field(default_factory=dict)
    groups_begun: int = 0
    # The sum of the groups' weights and of the run's own.
    weight_in_all: int = 0
    tallies: dict[str, Tally] = field(default_factory=dict)
    config_maps: dict[str, dict[str, str]] = field(default_factory=dict)
    written_by: str = ""
    # As `Lineage` had them when the last run continued as new.
    reset_run_id: str = ""
    seconds_skipped: float = 0

    def to_bytes(self) -> bytes:
        return zlib.compress(json.dumps(self, separators=(",", ":"), default=vars).encode())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        fields = json.loads(zlib.decompress(data))
        groups = {key: GroupProgress(**group) for key, group in fields.pop("groups", {}).items()}
        return cls(**fields, groups=groups)


def pending_steps(names: Iterable[str]) -> dict[str, StepResult]:
    return {name: {"state": "Pending", "output": None, "error": None} for name in names}

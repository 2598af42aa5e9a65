"""The state of a definition's run, which continue-as-new passes to the next run."""

import json
import zlib
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from perdure_model.definition.summary import StepOutcome, StepState


class Error(TypedDict):
    message: str
    type: str
    step: str | None


class StepResult(TypedDict):
    """What expressions see as steps.NAME."""

    state: StepState
    output: Any
    error: Error | None


class Cursor(TypedDict):
    """How far a step is through its items. A step without forEach has one."""

    count: int
    next: int
    # The items under way, by index, and when each began.
    open: dict[str, float]


@dataclass
class Progress:
    input: Any
    # What expressions see as `run`, with its times in RFC 3339 form.
    run: dict[str, Any]
    # When a worker first ran the workflow, in seconds since the epoch.
    began: float
    steps: dict[str, StepResult] = field(default_factory=dict)
    cursors: dict[str, Cursor] = field(default_factory=dict)
    # The steps and items that have started and have a compensation, oldest first.
    to_undo: list[tuple[str, int]] = field(default_factory=list)
    outcome: StepOutcome | None = None
    failure: Error | None = None
    output: Any = None
    written_by: str = ""
    # As `Lineage` had them when the last run continued as new.
    reset_run_id: str = ""
    seconds_skipped: float = 0

    def to_bytes(self) -> bytes:
        return zlib.compress(json.dumps(vars(self), separators=(",", ":")).encode())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**json.loads(zlib.decompress(data)))

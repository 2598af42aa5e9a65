"""When the values that workflow code sends are checked, so that a replay refuses exactly what the run refused.

A history may come from a worker that checked nothing. So a run records a marker with its first refusal, and a replay
checks values only from that marker on.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from perdure.replay.instance import WorkflowInstance

Result = TypeVar("Result")

_REFUSAL_MARKER = "perdure-value-refused"


def sending_run() -> "WorkflowInstance | None":
    # Not at the top, since a run encodes values itself.
    from perdure.replay.instance import running

    return running()


def checks_values(run: "WorkflowInstance") -> bool:
    return run.read_only or not run.replaying or _REFUSAL_MARKER in run.recorded_patches


def record_refusal(run: "WorkflowInstance | None") -> None:
    if run is not None and not run.read_only and not run.replaying:
        run.patched(_REFUSAL_MARKER)


def run_check(run: "WorkflowInstance | None", check: Callable[..., Result], *args: object) -> Result:
    """A check calls the user's validators. A replay may skip it, so they must not use up the run's random numbers."""
    if run is None or run.read_only:
        return check(*args)
    run.read_only = True
    try:
        return check(*args)
    finally:
        run.read_only = False

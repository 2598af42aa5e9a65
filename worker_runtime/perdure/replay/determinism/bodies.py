"""The two bodies that a standard function can have in a workflow: one that replays, and one that refuses."""

import sys
from collections.abc import Callable
from typing import Any

from perdure.replay.determinism.diverting import Function, divert_function
from perdure.replay.faults import is_bystander
from perdure.replay.loop import USE_AN_ACTIVITY
from perdure.replay.run import Run, running


def acting() -> Run | None:
    """The run whose own code is calling, if any."""
    run = running()
    return run if run and not is_bystander(sys._getframe(1)) else None


def recorded(value: Callable[..., Any]) -> Function:
    def inside(outside: Function, *args: Any, **kwargs: Any) -> Any:
        run = acting()
        return value(run, outside, *args, **kwargs) if run else outside(*args, **kwargs)

    return inside


def refused(what: str, remedy: str = USE_AN_ACTIVITY) -> Function:
    return recorded(lambda run, *args, **kwargs: run.loop.refuse(what, remedy))


def divert(function: Function, inside: Function) -> None:
    outside: Function = divert_function(function, lambda *args, **kwargs: inside(outside, *args, **kwargs))

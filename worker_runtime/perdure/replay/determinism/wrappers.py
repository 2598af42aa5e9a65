"""The two kinds of wrapper for a standard function in a workflow: one is deterministic, and one refuses the call."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from perdure.replay.determinism.patching import Function
from perdure.replay.errors import is_passthrough
from perdure.replay.instance import WorkflowInstance, running
from perdure.replay.loop import USE_AN_ACTIVITY

_collecting: set[int] = set()


def current_run() -> WorkflowInstance | None:
    """The run whose own code is calling, if any."""
    run = running()
    if run is None or threading.get_ident() in _collecting or is_passthrough(sys._getframe(1)):
        return None
    return run


def note_collection(phase: str, info: object) -> None:
    """Tracks garbage collection, which runs unrelated finalizers on whichever stack it interrupts."""
    if phase == "start":
        _collecting.add(threading.get_ident())
    else:
        _collecting.clear()


def deterministic(value: Callable[..., Any]) -> Function:
    def inside(original: Function, *args: Any, **kwargs: Any) -> Any:
        run = current_run()
        return value(run, original, *args, **kwargs) if run else original(*args, **kwargs)

    return inside


def refused(what: str, remedy: str = USE_AN_ACTIVITY) -> Function:
    return deterministic(lambda run, *args, **kwargs: run.loop.refuse(what, remedy))

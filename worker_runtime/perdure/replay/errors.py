"""The errors that stall a run, and helpers that find the line of workflow code at fault."""

import asyncio
import linecache
import os
import sysconfig
from types import FrameType
from typing import Any

_RUNTIME = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LOOP = os.path.join(os.path.dirname(__file__), "loop.py")
_STANDARD = sysconfig.get_path("stdlib") + os.sep

# These modules may do I/O and read clocks inside a workflow, because the results never reach its code.
_PASSTHROUGH_MODULES = {
    *("importlib", "zoneinfo", "logging", "warnings", "linecache", "traceback", "inspect"),
    *("bdb", "pdb", "coverage", "_pytest", "_pydevd_bundle"),
}
# pydantic-ai builds an HTTP client for each model that it names, and gives messages random ids that decide nothing.
_PASSTHROUGH_PREFIXES = ("pydantic_ai.providers", "pydantic_ai._uuid")

SourceLocation = tuple[str, int]


class Stalled(Exception):
    """The run cannot continue with this code. Its workflow task fails, and is retried until it succeeds."""


class NondeterminismError(Stalled):
    """The code did something other than what the history records."""


class ForbiddenInWorkflow(Stalled):
    """Workflow code did something that a replay could not repeat."""


class WorkflowStuck(Stalled):
    """Workflow code ran for too long without waiting for anything."""


class Interrupt(BaseException):
    """Unwinds workflow code that is evicted or stuck. Nothing that the code does afterwards has any effect."""


def location_of(frame: FrameType | None) -> SourceLocation | None:
    """The innermost line of the user's code on a stack, or failing that of a library's, within the workflow."""
    library = None
    while frame and not (frame.f_code.co_name == "drain" and frame.f_code.co_filename == _LOOP):
        file = frame.f_code.co_filename
        if "-packages" in file and not file.startswith(_RUNTIME):
            library = library or (file, frame.f_lineno)
        elif not file.startswith((_RUNTIME, _STANDARD, "<frozen")):
            return file, frame.f_lineno
        frame = frame.f_back
    return library


def waiting_location(task: asyncio.Task[Any]) -> SourceLocation | None:
    location = None
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        location = location_of(frame) or location
        awaited = getattr(awaited, "cr_await", None)
    return location


def describe_location(location: SourceLocation | None) -> str:
    if location is None:
        return "an unknown line"
    file, line = location
    source = linecache.getline(file, line).strip()
    return f"{file}:{line} (`{source}`)" if source else f"{file}:{line}"


def is_passthrough(frame: FrameType | None) -> bool:
    """Whether the workflow's stack passes through an import, a log handler, a debugger or the like."""
    while frame and not frame.f_code.co_filename.startswith(_LOOP):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] in _PASSTHROUGH_MODULES or module.startswith(_PASSTHROUGH_PREFIXES):
            return True
        frame = frame.f_back
    return False

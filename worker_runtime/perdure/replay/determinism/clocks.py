"""The standard clocks, which in a workflow show the time of its current task."""

import datetime
import time
from typing import Any

from perdure.replay.determinism.patching import Function, Patches
from perdure.replay.determinism.wrappers import deterministic, refused
from perdure.replay.instance import WorkflowInstance


def _builtin_type(kind: type) -> type:
    """While freezegun is active, the names `date` and `datetime` stand for its subclasses."""
    return next(each for each in kind.__mro__ if each.__module__ == "datetime")


def _elapsed(run: WorkflowInstance, original: Function) -> int:
    return run.now - run.start_time


def _now(run: WorkflowInstance, original: Any, tz: datetime.tzinfo | None = None) -> Any:
    kind = class_of(original)
    return kind.fromtimestamp(run.now // 10**9, tz).replace(microsecond=run.now // 1000 % 10**6)


def class_of(original: Any) -> Any:
    """The class on which a class method was called."""
    return original.__self__.__self__


def or_now(run: WorkflowInstance, seconds: float | None) -> float:
    return run.now / 1e9 if seconds is None else seconds


DATE, DATETIME = _builtin_type(datetime.date), _builtin_type(datetime.datetime)

PATCHES: Patches = {
    (time, "time"): deterministic(lambda run, _: run.now / 1e9),
    (time, "time_ns"): deterministic(lambda run, _: run.now),
    (time, "gmtime"): deterministic(lambda run, original, seconds=None: original(or_now(run, seconds))),
    (time, "monotonic"): deterministic(lambda run, _: _elapsed(run, _) / 1e9),
    (time, "monotonic_ns"): deterministic(_elapsed),
    (time, "perf_counter"): deterministic(lambda run, _: _elapsed(run, _) / 1e9),
    (time, "perf_counter_ns"): deterministic(_elapsed),
    (time, "sleep"): refused("call time.sleep", "Use `await asyncio.sleep()`, which is a durable timer."),
    **{
        (time, name + unit): refused(f"call time.{name}", "Use perdure.now().")
        for name in ("process_time", "thread_time", "clock_gettime")
        for unit in ("", "_ns")
    },
    (DATETIME, "now"): deterministic(_now),
    (DATETIME, "utcnow"): deterministic(lambda run, original: _now(run, original, datetime.UTC).replace(tzinfo=None)),
    (DATE, "today"): deterministic(lambda run, original: class_of(original).fromtimestamp(run.now / 1e9)),
}

"""The standard clocks, which in a workflow show the time of its current task."""

import datetime
import time
from typing import Any

from perdure.replay.determinism.patching import Function, Patches
from perdure.replay.determinism.wrappers import recorded, refused
from perdure.replay.instance import WorkflowInstance


def builtin_type(kind: type) -> type:
    """While freezegun is active, the names `date` and `datetime` stand for its subclasses."""
    return next(each for each in kind.__mro__ if each.__module__ == "datetime")


def _elapsed(run: WorkflowInstance, outside: Function) -> int:
    return run.now - run.start_time


def _now(run: WorkflowInstance, outside: Any, tz: datetime.tzinfo | None = None) -> Any:
    kind = class_of(outside)
    return kind.fromtimestamp(run.now // 10**9, tz).replace(microsecond=run.now // 1000 % 10**6)


def class_of(outside: Any) -> Any:
    """The class on which a class method was called."""
    return outside.__self__.__self__


def or_now(run: WorkflowInstance, seconds: float | None) -> float:
    return run.now / 1e9 if seconds is None else seconds


_DATE, _DATETIME = builtin_type(datetime.date), builtin_type(datetime.datetime)

PATCHES: Patches = {
    (time, "time"): recorded(lambda run, _: run.now / 1e9),
    (time, "time_ns"): recorded(lambda run, _: run.now),
    (time, "gmtime"): recorded(lambda run, outside, seconds=None: outside(or_now(run, seconds))),
    (time, "monotonic"): recorded(lambda run, _: _elapsed(run, _) / 1e9),
    (time, "monotonic_ns"): recorded(_elapsed),
    (time, "perf_counter"): recorded(lambda run, _: _elapsed(run, _) / 1e9),
    (time, "perf_counter_ns"): recorded(_elapsed),
    (time, "sleep"): refused("call time.sleep", "Use `await asyncio.sleep()`, which is a durable timer."),
    **{
        (time, name + unit): refused(f"call time.{name}", "Use perdure.now().")
        for name in ("process_time", "thread_time", "clock_gettime")
        for unit in ("", "_ns")
    },
    (_DATETIME, "now"): recorded(_now),
    (_DATETIME, "utcnow"): recorded(lambda run, outside: _now(run, outside, datetime.UTC).replace(tzinfo=None)),
    (_DATE, "today"): recorded(lambda run, outside: class_of(outside).fromtimestamp(run.now / 1e9)),
}

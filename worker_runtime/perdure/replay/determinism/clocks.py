"""The standard clocks, which in a workflow show the time of its current task."""

import datetime
import time
from typing import Any

from perdure.replay.determinism.bodies import acting, recorded, refused
from perdure.replay.determinism.diverting import (
    Diverted,
    Function,
    set_on_builtin_type,
)
from perdure.replay.run import Run

_ZONE = "UTC offsets "


def divert_clocks() -> list[Diverted]:
    def elapsed(run: Run, _: Function) -> int:
        return run.now - run.start_time

    def or_now(run: Run, outside: Function, seconds: float | None = None) -> Any:
        if outside.__name__ != "gmtime":
            _check_zone(run)
        return outside(run.now / 1e9 if seconds is None else seconds)

    def formatted(run: Run, outside: Function, pattern: str, moment: Any = None) -> Any:
        return outside(pattern, moment or time.localtime())

    insides = {
        "time": recorded(lambda run, _: run.now / 1e9),
        "time_ns": recorded(lambda run, _: run.now),
        "strftime": recorded(formatted),
        "asctime": recorded(lambda run, outside, moment=None: outside(moment or time.localtime())),
        "sleep": refused("call time.sleep", "Use `await asyncio.sleep()`, which is a durable timer."),
        **dict.fromkeys(["gmtime", "localtime", "ctime"], recorded(or_now)),
        **dict.fromkeys(["monotonic", "perf_counter"], recorded(lambda run, _: elapsed(run, _) / 1e9)),
        **dict.fromkeys(["monotonic_ns", "perf_counter_ns"], recorded(elapsed)),
    }
    for name in ("process_time", "thread_time", "clock_gettime"):
        insides[name] = insides[f"{name}_ns"] = refused(f"call time.{name}", "Use perdure.now().")
    return [Diverted(time, name, inside) for name, inside in insides.items() if hasattr(time, name)]


def divert_datetime() -> dict[Any, Function]:
    """Returns what replaces each of the bound methods that others may hold."""
    kind, date = datetime.datetime, datetime.date
    real_now, real_utcnow, real_today = vars(kind)["now"], vars(kind)["utcnow"], vars(date)["today"]
    taken_earlier = kind.now, kind.utcnow, kind.today, date.today

    def now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
        if (run := acting()) is None:
            return real_now(cls, tz)
        if tz is None:
            _check_zone(run)
        return cls.fromtimestamp(run.now // 10**9, tz).replace(microsecond=run.now // 1000 % 10**6)

    def utcnow(cls: Any) -> Any:
        return now(cls, datetime.UTC).replace(tzinfo=None) if acting() else real_utcnow(cls)

    def today(cls: Any) -> Any:
        if (run := acting()) is None:
            return real_today(cls)
        _check_zone(run)
        return cls.fromtimestamp(run.now / 1e9)

    set_on_builtin_type(kind, "now", classmethod(now))
    set_on_builtin_type(kind, "utcnow", classmethod(utcnow))
    set_on_builtin_type(date, "today", classmethod(today))
    return dict(zip(taken_earlier, (kind.now, kind.utcnow, kind.today, date.today), strict=True))


def _check_zone(run: Run) -> None:
    """Local time replays only in the zone where it was first read, so that zone is recorded."""
    zone = f"{_ZONE}{-time.timezone} {-time.altzone}"
    if not run.read_only and not run.patched(zone) and any(each.startswith(_ZONE) for each in run.recorded_patches):
        run.loop.refuse(
            "read the local time in a time zone other than the one that it was first run in",
            "Give this worker the same TZ. New code should use perdure.now(), or datetime.now() with a zone.",
        )

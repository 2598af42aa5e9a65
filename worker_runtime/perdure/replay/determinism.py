"""Makes the standard library safe in workflows: each source of chance either replays or is refused."""

import datetime
import functools
import os
import random
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from perdure.replay import stable
from perdure.replay.diverting import Diverted, Function, divert_class, divert_function, rebind, set_on_builtin_type
from perdure.replay.faults import is_bystander
from perdure.replay.loop import USE_AN_ACTIVITY
from perdure.replay.run import Run, running

_FORBIDDEN_EVENTS = {
    **dict.fromkeys(
        ["socket.__new__", "socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo"],
        "use the network",
    ),
    **dict.fromkeys(["socket.gethostbyname", "socket.gethostbyaddr", "http.client.send"], "use the network"),
    **dict.fromkeys(
        ["subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn", "os.kill"],
        "start or signal a process",
    ),
    **dict.fromkeys(
        ["open", "os.listdir", "os.scandir", "os.mkdir", "os.rmdir", "os.remove", "os.rename", "os.truncate"],
        "use files",
    ),
    **dict.fromkeys(["os.link", "os.symlink", "os.chmod", "os.chown", "os.utime", "sqlite3.connect"], "use files"),
    **dict.fromkeys(["_thread.start_new_thread", "_thread.start_joinable_thread"], "start a thread"),
    "builtins.input": "read input",
}


def _acting() -> Run | None:
    """The run whose own code is calling, if any."""
    run = running()
    return run if run and not is_bystander(sys._getframe(1)) else None


def _recorded(value: Callable[..., Any]) -> Function:
    def inside(outside: Function, *args: Any, **kwargs: Any) -> Any:
        run = _acting()
        return value(run, outside, *args, **kwargs) if run else outside(*args, **kwargs)

    return inside


def _refused(what: str, remedy: str = USE_AN_ACTIVITY) -> Function:
    return _recorded(lambda run, *args, **kwargs: run.loop.refuse(what, remedy))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _FORBIDDEN_EVENTS and (run := _acting()):
        run.loop.refuse(_FORBIDDEN_EVENTS[event], USE_AN_ACTIVITY)


class _SharedRandom(random.Random):
    """Becomes the class of the generator behind `random.choice` and the rest."""

    def random(self) -> float:
        return run.random.random() if (run := _acting()) else super().random()

    def getrandbits(self, k: int, /) -> int:
        return run.random.getrandbits(k) if (run := _acting()) else super().getrandbits(k)

    # `gauss` makes values in pairs, and keeps the second here.
    @property
    def gauss_next(self) -> Any:
        return vars(run.random if (run := _acting()) else self)["gauss_next"]

    @gauss_next.setter
    def gauss_next(self, value: Any) -> None:
        vars(run.random if (run := _acting()) else self)["gauss_next"] = value


def _divert_clocks() -> list[Diverted]:
    def elapsed(run: Run, _: Function) -> int:
        return run.now - run.start_time

    def or_now(run: Run, outside: Function, seconds: float | None = None) -> Any:
        return outside(run.now / 1e9 if seconds is None else seconds)

    def formatted(run: Run, outside: Function, pattern: str, moment: Any = None) -> Any:
        return outside(pattern, moment or time.localtime())

    insides = {
        "time": _recorded(lambda run, _: run.now / 1e9),
        "time_ns": _recorded(lambda run, _: run.now),
        "strftime": _recorded(formatted),
        "asctime": _recorded(lambda run, outside, moment=None: outside(moment or time.localtime())),
        "sleep": _refused("call time.sleep", "Use `await asyncio.sleep()`, which is a durable timer."),
        **dict.fromkeys(["gmtime", "localtime", "ctime"], _recorded(or_now)),
        **dict.fromkeys(["monotonic", "perf_counter"], _recorded(lambda run, _: elapsed(run, _) / 1e9)),
        **dict.fromkeys(["monotonic_ns", "perf_counter_ns"], _recorded(elapsed)),
    }
    for name in ("process_time", "thread_time", "clock_gettime"):
        insides[name] = insides[f"{name}_ns"] = _refused(f"call time.{name}", "Use perdure.now().")
    return [Diverted(time, name, inside) for name, inside in insides.items() if hasattr(time, name)]


def _divert_datetime() -> dict[Any, Function]:
    kind = datetime.datetime
    real_now, real_utcnow = vars(kind)["now"], vars(kind)["utcnow"]
    taken_earlier = kind.now, kind.utcnow

    def now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
        if (run := _acting()) is None:
            return real_now(cls, tz)
        return cls.fromtimestamp(run.now // 10**9, tz).replace(microsecond=run.now // 1000 % 10**6)

    def utcnow(cls: Any) -> Any:
        return now(cls, datetime.UTC).replace(tzinfo=None) if _acting() else real_utcnow(cls)

    set_on_builtin_type(kind, "now", classmethod(now))
    set_on_builtin_type(kind, "utcnow", classmethod(utcnow))
    return dict(zip(taken_earlier, (kind.now, kind.utcnow), strict=True))


def _divert_chance() -> list[Diverted]:
    shared: Any = vars(random)["_inst"]
    shared.__class__ = _SharedRandom

    def seed(run: Run, outside: Function, generator: random.Random, a: Any = None, version: int = 2) -> None:
        outside(
            run.random if generator is shared else generator, run.random.getrandbits(128) if a is None else a, version
        )

    _divert(random.Random.seed, _recorded(seed))
    _divert(uuid.uuid4, _recorded(lambda run, _: uuid.UUID(int=run.random.getrandbits(128), version=4)))
    _divert(uuid.uuid1, _refused("call uuid1", "Use uuid.uuid4(), which replays."))
    secret = _refused(
        "ask for secure random bytes", f"`random` and `uuid4` replay, but are not secret. {USE_AN_ACTIVITY}"
    )
    return [
        Diverted(random, "random", lambda _: shared.random()),
        Diverted(random, "getrandbits", lambda _, k: shared.getrandbits(k)),
        Diverted(random, "_urandom", secret),
        Diverted(os, "urandom", secret),
    ]


def _divert(function: Function, inside: Function) -> None:
    outside: Function = divert_function(function, lambda *args, **kwargs: inside(outside, *args, **kwargs))


@functools.cache
def install() -> None:
    """Once for the process, before it runs any workflow. A process that only has a Client is left as it is."""
    for function, replacement in stable.FUNCTIONS.items():
        divert_function(function, replacement)
    for kind, subclass in stable.CLASSES.items():
        divert_class(kind, subclass)
    _divert(threading.Condition.wait, _refused("wait for a thread", "Use asyncio's locks, queues and events."))
    # These raise no audit event.
    unaudited = [Diverted(os, name, _refused("use files")) for name in ("stat", "lstat", "access", "readlink")]
    diverted = [*unaudited, *_divert_clocks(), *_divert_chance()]
    rebind({each.outside: each for each in diverted} | _divert_datetime())
    sys.addaudithook(_audit)

"""Makes the standard library safe in workflows: each source of nondeterminism either replays or is refused."""

import asyncio
import functools
import gc
import os
import posix
import sys
import threading
import zoneinfo
from typing import Any

from perdure.replay import asyncio_compat
from perdure.replay.determinism import clocks, local_time, randomness
from perdure.replay.determinism.patching import Function, Patches, patch
from perdure.replay.determinism.wrappers import current_run, note_collection, refused
from perdure.replay.loop import USE_AN_ACTIVITY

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


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _FORBIDDEN_EVENTS and (run := current_run()):
        if event == "open" and _is_zone_file(args[0]) and args[2] & os.O_ACCMODE == os.O_RDONLY:
            return
        run.loop.refuse(_FORBIDDEN_EVENTS[event], USE_AN_ACTIVITY)


def _is_zone_file(path: object) -> bool:
    """zoneinfo, pytz and dateutil read a time zone when it is first used. Like an import, that is allowed."""
    if not isinstance(path, str):
        return False
    directories = tuple(os.path.join(directory, "") for directory in zoneinfo.TZPATH)
    return "/zoneinfo/" in path or path.startswith(directories)


_refuse_files = refused("use files")


def _stat_file(original: Function, path: object, *args: Any, **kwargs: Any) -> Any:
    if _is_zone_file(path):
        return original(path, *args, **kwargs)
    return _refuse_files(original, path, *args, **kwargs)


def _replace_with(function: Function) -> Function:
    return lambda original, *args, **kwargs: function(*args, **kwargs)


def _init_as(standard: type, replacement: Any) -> Function:
    """A wrapper for `__init__`, which turns an instance of the standard class into one of its subclass."""

    def init(original: Function, instance: object, *args: Any, **kwargs: Any) -> None:
        if type(instance) is standard:
            instance.__class__ = replacement
            replacement.__init__(instance, *args, **kwargs)
        else:
            original(instance, *args, **kwargs)

    return init


@functools.cache
def install() -> None:
    """Patches the process once, before it runs any workflow. A process that only has a Client is not patched."""
    patches: Patches = {
        **{(asyncio.tasks, function.__name__): _replace_with(function) for function in asyncio_compat.FUNCTIONS},
        **{(kind, "__init__"): _init_as(kind, replacement) for kind, replacement in asyncio_compat.CLASSES.items()},
        (threading.Condition, "wait"): refused("wait for a thread", "Use asyncio's locks, queues and events."),
        # These functions raise no audit event, and in some releases of Python 3.11 neither does a thread's start.
        (threading.Thread, "start"): refused("start a thread"),
        **{(posix, name): _stat_file for name in ("stat", "lstat", "access", "readlink")},
        **clocks.PATCHES,
        **local_time.PATCHES,
        **randomness.PATCHES,
    }
    randomness.pin_shared_methods()
    patch(patches)
    gc.callbacks.append(note_collection)
    sys.addaudithook(_audit)

"""Makes the standard library safe in workflows: each source of chance either replays or is refused."""

import functools
import gc
import os
import sys
import threading
from typing import Any

from perdure.replay import stable
from perdure.replay.determinism.bodies import acting, divert, note_collection, refused
from perdure.replay.determinism.chance import divert_chance
from perdure.replay.determinism.clocks import divert_clocks, divert_datetime
from perdure.replay.determinism.diverting import Diverted, divert_class, divert_function, rebind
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
    if event in _FORBIDDEN_EVENTS and (run := acting()):
        run.loop.refuse(_FORBIDDEN_EVENTS[event], USE_AN_ACTIVITY)


@functools.cache
def install() -> None:
    """Once for the process, before it runs any workflow. A process that only has a Client is left as it is."""
    for function, replacement in stable.FUNCTIONS.items():
        divert_function(function, replacement)
    for kind, subclass in stable.CLASSES.items():
        divert_class(kind, subclass)
    divert(threading.Condition.wait, refused("wait for a thread", "Use asyncio's locks, queues and events."))
    # These raise no audit event.
    unaudited = [Diverted(os, name, refused("use files")) for name in ("stat", "lstat", "access", "readlink")]
    diverted = [*unaudited, *divert_clocks(), *divert_chance()]
    rebind({each.outside: each for each in diverted} | divert_datetime())
    gc.callbacks.append(note_collection)
    sys.addaudithook(_audit)

"""Served by worker processes. An activity notes its attempt in a directory, and lasts until `finish` is there."""

import ctypes
import os
import time
from pathlib import Path

import perdure


def hold(directory: Path, pause) -> int:
    attempt = perdure.activity_info().attempt
    (directory / f"attempt-{attempt}").write_text(str(os.getpid()))
    while not (directory / "finish").exists():
        pause()
    return attempt


@perdure.activity(timeout=3600)
def on_a_thread(directory: Path) -> int:
    return hold(directory, lambda: time.sleep(0.02))


@perdure.activity(timeout=3600)
async def blocking_the_interpreter(directory: Path) -> int:
    # Through PyDLL the call keeps the GIL, so no other thread runs either.
    return hold(directory, lambda: ctypes.PyDLL(None).sleep(13))


@perdure.workflow
async def run_activity(name: str, directory: Path) -> int:
    return await perdure.activity_named(name, returns=int, timeout=3600)(directory)

"""Served by worker processes. Each activity notes its attempt in a directory, and returns its number."""

import ctypes
import time
from pathlib import Path

import perdure
from perdure_protocol.names import SESSION_GRACE_SECONDS


def note_attempt(directory: Path) -> int:
    attempt = perdure.activity_info().attempt
    (directory / f"attempt-{attempt}").touch()
    return attempt


@perdure.activity(timeout=3600)
def on_a_thread(directory: Path) -> int:
    """Lasts until the file `finish` exists."""
    attempt = note_attempt(directory)
    while not (directory / "finish").exists():
        time.sleep(0.02)
    return attempt


@perdure.activity(timeout=3600)
async def blocking_the_interpreter(directory: Path) -> int:
    """This needs real time: only gRPC's own threads, which the simulation lacks, keep the session alive meanwhile."""
    attempt = note_attempt(directory)
    # Through PyDLL the call keeps the GIL, so no other Python thread runs either.
    ctypes.PyDLL(None).sleep(SESSION_GRACE_SECONDS + 3)
    return attempt


@perdure.workflow
async def run_activity(name: str, directory: Path) -> int:
    return await perdure.activity_named(name, returns=int, timeout=3600)(directory)

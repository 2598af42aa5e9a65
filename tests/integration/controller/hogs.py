"""Workflows that would fill any store."""

import asyncio
import random

import perdure
from tests.integration.workflows import message

stop = perdure.Signal[None]("stop")


def noise(size, seed=0):
    """Bytes that packing cannot shrink."""
    return random.Random(seed).randbytes(size)


@perdure.workflow
async def loop(state: bytes, pause: float = 0, turns: int = 0) -> int:
    await asyncio.sleep(pause)
    if stop.unread():
        return turns
    return perdure.continue_as_new(state, pause, turns + 1)


@perdure.workflow
async def sink() -> list[int]:
    """Returns the numbers of the signals that it had."""
    await stop.receive()
    return [number for number, _ in message.drain()]


@perdure.workflow
async def brood(state: bytes, pause: float = 0) -> None:
    """Each child is small, and has two of its own."""
    await asyncio.sleep(pause)
    id = perdure.info().workflow_id
    await asyncio.gather(*(brood.options(id=f"{id}.{number}")(state, pause) for number in range(2)))


@perdure.workflow
async def keep(state: bytes) -> None:
    pass


HOGS = [loop, sink, brood, keep]

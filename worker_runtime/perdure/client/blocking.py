"""Lets synchronous code use the client, by running it on a loop in the background."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, TypeVar, overload

Result = TypeVar("Result")

_lock = threading.Lock()
# By process id, since a fork keeps the loop and loses its thread.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


@overload
def block_on(work: Awaitable[Result]) -> Result: ...
@overload
def block_on(work: AsyncIterator[Result]) -> Iterator[Result]: ...
def block_on(work: Awaitable[Any] | AsyncIterator[Any]) -> Any:
    """Waits for a client's call, or iterates over its answers, from any thread. Connect that client this way too."""
    if isinstance(work, AsyncIterator):
        return _iterate(work)
    pending = asyncio.run_coroutine_threadsafe(_awaited(work), _background_loop())
    try:
        return pending.result()
    finally:
        pending.cancel()


async def _awaited(work: Awaitable[Result]) -> Result:
    return await work


def _iterate(items: AsyncIterator[Result]) -> Iterator[Result]:
    while True:
        try:
            item = block_on(anext(items))
        except StopAsyncIteration:
            return
        yield item


def _background_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="perdure-client", daemon=True).start()
        return _loops[os.getpid()]

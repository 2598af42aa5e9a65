"""Deterministic versions of gather, wait, wait_for and as_completed."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from typing import Any, Self

from perdure.replay.loop import AnyFuture, Future, WorkflowLoop, running_loop


class _Gathering(Future):
    children: list[AnyFuture]
    cancel_requested = False

    def cancel(self, msg: Any = None) -> bool:
        cancelled = [child.cancel(msg) for child in self.children if not self.done()]
        self.cancel_requested |= any(cancelled)
        return any(cancelled)


def gather(*awaitables: Awaitable[Any], return_exceptions: bool = False) -> AnyFuture:
    futures = {each: asyncio.ensure_future(each) for each in dict.fromkeys(awaitables)}
    outer = running_loop().create_future(_Gathering)
    outer.children = list(futures.values())
    left = len(futures)

    def finish(child: AnyFuture) -> None:
        nonlocal left
        left -= 1
        error = _error_of(child)
        if outer.done():
            return
        if error is not None and not return_exceptions:
            outer.set_exception(error)
        elif not left and outer.cancel_requested:
            outer.set_exception(asyncio.CancelledError())
        elif not left:
            outer.set_result([_outcome_of(futures[each]) for each in awaitables])

    for child in outer.children:
        child.add_done_callback(finish)
    if not futures:
        outer.set_result([])
    return outer  # type: ignore[no-any-return]


def _error_of(future: AnyFuture) -> BaseException | None:
    return asyncio.CancelledError() if future.cancelled() else future.exception()


def _outcome_of(future: AnyFuture) -> object:
    error = _error_of(future)
    return future.result() if error is None else error


async def wait_for(fut: Awaitable[Any], timeout: float | None) -> Any:
    async with asyncio.timeout(timeout):
        return await fut


async def wait(
    fs: Iterable[AnyFuture], *, timeout: float | None = None, return_when: str = asyncio.ALL_COMPLETED
) -> tuple[set[AnyFuture], set[AnyFuture]]:
    futures = list(dict.fromkeys(fs))
    if not futures:
        raise ValueError("Set of Tasks/Futures is empty.")
    if return_when not in (asyncio.FIRST_COMPLETED, asyncio.FIRST_EXCEPTION, asyncio.ALL_COMPLETED):
        raise ValueError(f"Invalid return_when value: {return_when}")
    if not all(map(asyncio.isfuture, futures)):
        raise TypeError("Passing coroutines is forbidden, use tasks explicitly.")
    loop: WorkflowLoop = running_loop()
    waiter = loop.create_future()
    left = len(futures)

    def release() -> None:
        if not waiter.done():
            waiter.set_result(None)

    def finish(future: AnyFuture) -> None:
        nonlocal left
        left -= 1
        failed = return_when == asyncio.FIRST_EXCEPTION and not future.cancelled() and future.exception()
        if failed or not left or return_when == asyncio.FIRST_COMPLETED:
            release()

    for future in futures:
        future.add_done_callback(finish)
    timer = None if timeout is None else loop.call_later(timeout, release)
    try:
        await waiter
    finally:
        if timer:
            timer.cancel()
        for future in futures:
            future.remove_done_callback(finish)
    return {future for future in futures if future.done()}, {future for future in futures if not future.done()}


class as_completed:
    """Supports both `for` and `async for`, as in Python 3.13."""

    def __init__(self, fs: Iterable[Awaitable[Any]], *, timeout: float | None = None) -> None:
        self._unfinished = dict.fromkeys(asyncio.ensure_future(each) for each in dict.fromkeys(fs))
        self._left = len(self._unfinished)
        self._finished: asyncio.Queue[AnyFuture | None] = asyncio.Queue()
        for future in self._unfinished:
            future.add_done_callback(self._finish)
        timed = timeout is not None and self._left
        self._timer = running_loop().call_later(timeout, self._expire) if timed else None

    def __iter__(self) -> Iterator[Coroutine[Any, Any, Any]]:
        return self

    def __next__(self) -> Coroutine[Any, Any, Any]:
        if not self._left:
            raise StopIteration
        self._left -= 1
        return self._result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AnyFuture:
        if not self._left:
            raise StopAsyncIteration
        self._left -= 1
        return await self._take()

    async def _result(self) -> Any:
        return (await self._take()).result()

    async def _take(self) -> AnyFuture:
        if (future := await self._finished.get()) is None:
            raise TimeoutError
        return future

    def _finish(self, future: AnyFuture) -> None:
        if future in self._unfinished:
            del self._unfinished[future]
            self._finished.put_nowait(future)
            if self._timer and not self._unfinished:
                self._timer.cancel()

    def _expire(self) -> None:
        while self._unfinished:
            self._unfinished.popitem()
            self._finished.put_nowait(None)

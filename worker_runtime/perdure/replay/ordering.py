"""asyncio's helpers, as workflows get them.

The standard ones follow set order, and take more or fewer turns of the loop from one Python version to the next.
Either would change the order of a workflow's commands. Histories depend on every turn here: change none.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from types import TracebackType
from typing import Any, Self

from perdure.replay.faults import Interrupt
from perdure.replay.loop import Future, WorkflowLoop, running_loop

AnyFuture = asyncio.Future[Any]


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
    """Iterates either way, as in Python 3.13."""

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


class TaskGroup(asyncio.TaskGroup):
    """Cancels in creation order. A cancellation from outside that meets a child's error is kept, as in Python 3.13."""

    def __init__(self) -> None:
        self._children: dict[asyncio.Task[Any], None] = {}
        self._failures: list[BaseException] = []
        self._parent: asyncio.Task[Any] | None = None
        self._emptied: AnyFuture | None = None
        self._leaving = self._stopping = self._cancelled_parent = False

    def __repr__(self) -> str:
        return f"<TaskGroup tasks={len(self._children)}>"

    async def __aenter__(self) -> Self:
        if self._parent:
            raise RuntimeError(f"{self!r} has already been entered")
        self._parent = asyncio.current_task()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Interrupt | GeneratorExit):
            return
        assert self._parent
        self._leaving = True
        cancellation = error if isinstance(error, asyncio.CancelledError) else None
        if error is not None:
            self._stop()
        while self._children:
            self._emptied = running_loop().create_future()
            try:
                await self._emptied
            except asyncio.CancelledError as raised:
                cancellation = cancellation or raised
                self._stop()
        if self._cancelled_parent and not self._parent.uncancel():
            cancellation = None
        if error is not None and not isinstance(error, asyncio.CancelledError):
            self._failures.append(error)
        if self._failures:
            if cancellation and self._parent.cancelling():
                self._parent.uncancel()
                self._parent.cancel()
            raise BaseExceptionGroup("unhandled errors in a TaskGroup", self._failures) from None
        if cancellation:
            raise cancellation

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if not self._parent or self._stopping or (self._leaving and not self._children):
            coro.close()
            raise RuntimeError(f"{self!r} is not open")
        task: asyncio.Task[Any] = running_loop().create_task(coro, **options)
        self._children[task] = None
        task.add_done_callback(self._finish)
        return task

    def _stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            for task in self._children:
                task.cancel()

    def _finish(self, task: asyncio.Task[Any]) -> None:
        del self._children[task]
        if not self._children and self._emptied and not self._emptied.done():
            self._emptied.set_result(None)
        if task.cancelled() or (error := task.exception()) is None:
            return
        self._failures.append(error)
        if not self._stopping and not self._leaving and self._parent:
            self._cancelled_parent = self._parent.cancel()
        self._stop()


class Semaphore(asyncio.Semaphore):
    """Hands a released permit straight to the longest waiter."""

    def __init__(self, value: int = 1) -> None:
        super().__init__(value)
        self._queue: deque[AnyFuture] = deque()

    def locked(self) -> bool:
        return not self._value

    async def acquire(self) -> Any:
        if self._value:
            self._value -= 1
            return True
        waiter = running_loop().create_future()
        self._queue.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                Semaphore.release(self)
            raise
        return True

    def release(self) -> None:
        while self._queue:
            if not (waiter := self._queue.popleft()).done():
                waiter.set_result(None)
                return
        self._value += 1


class BoundedSemaphore(asyncio.BoundedSemaphore, Semaphore):
    pass


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    asyncio.gather: gather,
    asyncio.wait_for: wait_for,
    asyncio.wait: wait,
    asyncio.as_completed: as_completed,
}
CLASSES: dict[type, type] = {
    asyncio.TaskGroup: TaskGroup,
    asyncio.Semaphore: Semaphore,
    asyncio.BoundedSemaphore: BoundedSemaphore,
}

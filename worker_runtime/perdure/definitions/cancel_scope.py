"""Cancellation helpers for the interpreter: a scope of tasks that stop together, timeouts and shielding."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from perdure.failures import Failure, TimedOut


class CancelScope:
    """Each task is cancelled at most once and always waited for, so its cleanup is never interrupted."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._idle = asyncio.Event()
        self.stopping = False
        self._error: BaseException | None = None

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._finished)
        if self.stopping:
            task.cancel()
        return task

    def stop(self) -> None:
        if not self.stopping:
            self.stopping = True
            for task in self._tasks:
                task.cancel()

    async def join(self, cancellable: bool = True) -> None:
        """Raises the first error, or else the cancellation that it received."""
        cancelled = None
        while self._tasks:
            self._idle.clear()
            try:
                await self._idle.wait()
            except asyncio.CancelledError as cancellation:
                if cancellable:
                    cancelled = cancellation
                    self.stop()
        if error := self._error or cancelled:
            raise error

    def _finished(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self._error = self._error or error
            self.stop()
        if not self._tasks:
            self._idle.set()


async def within(seconds: float | None, work: Coroutine[Any, Any, Any]) -> Any:
    """Stops the work when its time is up, waits for it to end, and raises TimedOut."""
    if seconds is None:
        return await work
    tasks = CancelScope()
    task = tasks.spawn(work)
    timer = asyncio.get_running_loop().call_later(seconds, tasks.stop)
    caller = asyncio.current_task()
    assert caller
    cancellations = caller.cancelling()
    try:
        await tasks.join()
    except Failure:
        # The caller may retry or go on after a failure, and is not cancelled a second time.
        if caller.cancelling() > cancellations:
            raise asyncio.CancelledError from None
        raise
    finally:
        timer.cancel()
    if task.cancelled():
        raise TimedOut("It timed out")
    return task.result()


async def with_cutoff(start: Callable[[], Coroutine[Any, Any, Any]], seconds_left: Callable[[], float | None]) -> Any:
    """When cancelled, gives the work only so long to clean up, and then passes the cancellation on without it."""
    task = asyncio.create_task(start())
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        # How it ends no longer matters, so an exception of its own must not be reported as unhandled.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await asyncio.wait([task], timeout=seconds_left())
        task.cancel()
        raise
    return task.result()


def is_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())


def raise_if_cancelled() -> None:
    """Raises a cancellation that another exception has masked, since asyncio does not deliver it twice."""
    if is_cancelled():
        raise asyncio.CancelledError


async def shielded(work: Coroutine[Any, Any, Any]) -> Any:
    """Runs the work to completion, ignoring any cancellation."""
    tasks = CancelScope()
    task = tasks.spawn(work)
    await tasks.join(cancellable=False)
    return task.result()

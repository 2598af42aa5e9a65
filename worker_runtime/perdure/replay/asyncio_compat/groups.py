"""A deterministic asyncio.TaskGroup."""

import asyncio
from types import TracebackType
from typing import Any, Self

from perdure.replay.errors import Interrupt
from perdure.replay.loop import AnyFuture, running_loop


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
        self._earlier_cancellations = self._parent.cancelling() if self._parent else 0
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
        if self._cancelled_parent and self._parent.uncancel() <= self._earlier_cancellations:
            cancellation = None
        if error is not None and not isinstance(error, asyncio.CancelledError):
            self._failures.append(error)
        if self._failures:
            if cancellation:
                running_loop().call_soon(self._renew_cancellation, self._parent)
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

    def _renew_cancellation(self, parent: asyncio.Task[Any]) -> None:
        # Deferred, since an enclosing timeout may be about to withdraw the cancellation. Only Python 3.13 honours that.
        if parent.cancelling() > self._earlier_cancellations and not parent.done():
            parent.uncancel()
            parent.cancel()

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

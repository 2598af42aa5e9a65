"""Deterministic versions of the locks whose wake-up order differs between Python versions."""

import asyncio
from collections import deque
from typing import Any

from perdure.replay.loop import AnyFuture, running_loop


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


class Condition(asyncio.Condition):
    """A waiter that is notified and then cancelled passes the notification on."""

    async def wait(self) -> Any:
        self.release()
        waiter = running_loop().create_future()
        waiters = vars(self)["_waiters"]
        waiters.append(waiter)
        cancellation = None
        try:
            await waiter
        except asyncio.CancelledError as raised:
            cancellation = raised
        waiters.remove(waiter)
        while True:
            try:
                await self.acquire()
                break
            except asyncio.CancelledError as raised:
                cancellation = raised
        if cancellation is None:
            return True
        if not waiter.cancelled():
            self.notify()
        raise cancellation

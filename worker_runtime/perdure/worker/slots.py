"""Shares a worker's activity slots between its polls and its eager activities."""

import asyncio
from collections import deque


class Slots:
    """A freed slot goes to a waiting poll first, so that eager work cannot starve the queue's backlog."""

    def __init__(self, count: int) -> None:
        self.count = self._free = count
        self._waiters: deque[asyncio.Future[None]] = deque()

    def take_if_free(self) -> bool:
        if not self._free:
            return False
        self._free -= 1
        return True

    async def take(self) -> None:
        if not self.take_if_free():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            await waiter

    def release(self, count: int = 1) -> None:
        self._free += count
        while self._free and self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                self._free -= 1
                waiter.set_result(None)

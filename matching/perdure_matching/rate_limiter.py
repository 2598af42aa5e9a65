"""Limits how many tasks a partition dispatches per second."""

import asyncio
from collections.abc import Callable

# After an idle period, this many seconds' worth of tasks may be dispatched at once.
_BURST_SECONDS = 0.1


class DispatchRateLimiter:
    def __init__(self, resume: Callable[[], None]) -> None:
        # None for no limit.
        self.rate: float | None = None
        # The rate that workers last asked for, which a policy may override.
        self.requested_rate: float | None = None
        self._resume = resume
        self._loop = asyncio.get_running_loop()
        self._last_at = float("-inf")
        self._timer: asyncio.TimerHandle | None = None

    def set(self, rate: float | None) -> None:
        if rate != self.rate:
            self.rate = rate
            self._wake()

    def allows(self) -> bool:
        """Takes a token if a task may be dispatched now. Otherwise `resume` is called when one may."""
        if self.rate is None:
            return True
        if not self.rate > 0:
            return False
        now, next_at = self._loop.time(), self._last_at + 1 / self.rate
        if now >= next_at:
            self._last_at = max(next_at, now - _BURST_SECONDS)
            return True
        self._timer = self._timer or self._loop.call_at(next_at, self._wake)
        return False

    def _wake(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._resume()

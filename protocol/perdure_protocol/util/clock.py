"""The wall clock, which is passed in so that tests can skip time and the simulation can control it."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from typing import Protocol

from perdure_protocol.util.units import SECOND


class Alarm(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """The system's clock. Times are nanoseconds since the epoch."""

    def now(self) -> int:
        return time.time_ns()

    def call_at(self, when: int, callback: Callable[[], object]) -> Alarm:
        """Calls back at about that time. The call may be early, since wall time can jump: check the clock again."""
        delay = min(max(when - self.now(), 0) / SECOND, 60)
        return asyncio.get_running_loop().call_later(delay, callback, context=contextvars.Context())

    async def wait(self, event: asyncio.Event, until: int | None) -> None:
        """Waits for the event, or until about that time, and clears the event."""
        alarm = None if until is None else self.call_at(until, event.set)
        try:
            await event.wait()
        finally:
            if alarm:
                alarm.cancel()
        event.clear()

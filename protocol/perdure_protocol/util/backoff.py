"""Exponential backoff between the attempts of a retry loop."""

import asyncio


class Backoff:
    def __init__(self, initial_seconds: float, max_seconds: float) -> None:
        self._initial_seconds = initial_seconds
        self._max_seconds = max_seconds
        # The next delay.
        self.seconds = initial_seconds

    def step(self) -> float:
        """Returns the next delay, and doubles the one after it."""
        delay = self.seconds
        self.seconds = min(delay * 2, self._max_seconds)
        return delay

    async def sleep(self) -> None:
        await asyncio.sleep(self.step())

    def reset(self) -> None:
        self.seconds = self._initial_seconds

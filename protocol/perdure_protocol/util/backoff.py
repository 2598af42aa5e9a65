"""Exponential backoff between the attempts of a retry loop."""

import asyncio


class Backoff:
    def __init__(self, initial_seconds: float, max_seconds: float) -> None:
        self._initial_seconds = initial_seconds
        self._max_seconds = max_seconds
        # The length of the next sleep.
        self.seconds = initial_seconds

    async def sleep(self) -> None:
        await asyncio.sleep(self.seconds)
        self.seconds = min(self.seconds * 2, self._max_seconds)

    def reset(self) -> None:
        self.seconds = self._initial_seconds

"""Runs a reconciler for each key that is marked: never twice at once, and again after a failure."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from perdure_operator.kube.api import ApiError, ConflictOrNotFound, ResourceKey
from perdure_protocol.errors import CallError
from perdure_protocol.util.background import Background

log = logging.getLogger(__name__)

_AT_ONCE = 16
_MAX_ATTEMPT_SECONDS = 60
_MAX_BACKOFF_SECONDS = 10


class WorkQueue:
    def __init__(
        self, name: str, reconcile: Callable[[ResourceKey], Awaitable[float | None]], background: Background
    ) -> None:
        """`reconcile` returns the seconds after which it wants to run again, if it does."""
        self._name = name
        self._reconcile = reconcile
        self._background = background
        self._slots = asyncio.Semaphore(_AT_ONCE)
        # For each key that has a task: whether it was marked since that task last began to reconcile.
        self._marked: dict[ResourceKey, bool] = {}
        self._timers: dict[ResourceKey, asyncio.TimerHandle] = {}
        self._open = False

    def enqueue(self, key: ResourceKey) -> None:
        idle = key not in self._marked
        self._marked[key] = True
        if idle and self._open:
            self._background.spawn(self._work(key))

    def open(self) -> None:
        self._open = True
        for key in self._marked:
            self._background.spawn(self._work(key))

    def close(self) -> None:
        self._open = False
        for timer in self._timers.values():
            timer.cancel()

    async def _work(self, key: ResourceKey) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        pause, again = 0.05, None
        while self._marked[key]:
            try:
                async with self._slots, asyncio.timeout(_MAX_ATTEMPT_SECONDS):
                    self._marked[key] = False
                    again = await self._reconcile(key)
                continue
            except ConflictOrNotFound:
                log.debug("%s %s changed meanwhile", self._name, key)
            except (ApiError, CallError, TimeoutError) as error:
                log.warning("%s %s will be tried again: %s", self._name, key, str(error) or "it took too long")
            except Exception:
                log.exception("%s %s will be tried again", self._name, key)
            self._marked[key] = True
            await asyncio.sleep(pause)
            pause = min(pause * 2, _MAX_BACKOFF_SECONDS)
        del self._marked[key]
        if again is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(max(again, 0), self.enqueue, key)

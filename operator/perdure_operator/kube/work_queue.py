"""A deduplicating work queue, as in client-go: a key is never reconciled concurrently, and failures are retried."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from perdure_operator.kube.api import STALE_ERRORS, ApiError, ResourceKey
from perdure_protocol.errors import CallError
from perdure_protocol.util.background import Background
from perdure_protocol.util.backoff import Backoff

log = logging.getLogger(__name__)

_MAX_CONCURRENT_RECONCILES = 16
_RECONCILE_TIMEOUT_SECONDS = 60

# Returns the seconds after which to requeue the key, or None.
Reconcile = Callable[[ResourceKey], Awaitable[float | None]]


class WorkQueue:
    def __init__(self, name: str, reconcile: Reconcile, background: Background) -> None:
        self._name = name
        self._reconcile = reconcile
        self._background = background
        self._workers = asyncio.Semaphore(_MAX_CONCURRENT_RECONCILES)
        # For each key that is queued or being processed: whether it was added since its last reconcile began.
        self._dirty: dict[ResourceKey, bool] = {}
        self._requeue_timers: dict[ResourceKey, asyncio.TimerHandle] = {}
        self._started = False

    def add(self, key: ResourceKey) -> None:
        is_new = key not in self._dirty
        self._dirty[key] = True
        if is_new and self._started:
            self._background.spawn(self._process(key))

    def start(self) -> None:
        self._started = True
        for key in self._dirty:
            self._background.spawn(self._process(key))

    def shut_down(self) -> None:
        self._started = False
        for timer in self._requeue_timers.values():
            timer.cancel()

    async def _process(self, key: ResourceKey) -> None:
        if timer := self._requeue_timers.pop(key, None):
            timer.cancel()
        backoff = Backoff(initial_seconds=0.05, max_seconds=10)
        requeue_after = None
        while self._dirty[key]:
            try:
                async with self._workers, asyncio.timeout(_RECONCILE_TIMEOUT_SECONDS):
                    self._dirty[key] = False
                    requeue_after = await self._reconcile(key)
                continue
            except STALE_ERRORS:
                log.debug("%s %s changed meanwhile", self._name, key)
            except (ApiError, CallError, TimeoutError) as error:
                log.warning("%s %s will be tried again: %s", self._name, key, str(error) or "it took too long")
            except Exception:
                log.exception("%s %s will be tried again", self._name, key)
            self._dirty[key] = True
            await backoff.sleep()
        del self._dirty[key]
        if requeue_after is not None:
            self._requeue_timers[key] = asyncio.get_running_loop().call_later(max(requeue_after, 0), self.add, key)

"""Fires the deadlines of the runs that are in memory."""

import asyncio
import heapq
import logging
from weakref import WeakKeyDictionary

from perdure_controller.machine import deadlines
from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.layout import RunName
from perdure_protocol.util.logs import log_fields

log = logging.getLogger(__name__)

_RUNS_PER_TURN = 200


class TimerQueue:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        # A heap. Runs are in it by name, so that an alarm does not keep an evicted run in memory.
        self._alarms: list[tuple[int, RunName]] = []
        self._earlier = asyncio.Event()
        self._next_alarm = WeakKeyDictionary[CachedRun, int]()

    async def run(self) -> None:
        while True:
            now = self._runs.clock.now()
            for _ in range(_RUNS_PER_TURN):
                if not self._alarms or self._alarms[0][0] > now:
                    await self._runs.clock.wait(self._earlier, self._alarms[0][0] if self._alarms else None)
                    break
                self._fire(*heapq.heappop(self._alarms))
            else:
                await asyncio.sleep(0)

    def arm(self, cached: CachedRun) -> None:
        when = deadlines.earliest(cached.run)
        # A later deadline needs no entry: the earlier alarm finds nothing due, and arms the next.
        if when and not 0 < self._next_alarm.get(cached, 0) <= when:
            self._next_alarm[cached] = when
            if not self._alarms or when < self._alarms[0][0]:
                self._earlier.set()
            heapq.heappush(self._alarms, (when, cached.name))

    def _fire(self, when: int, name: RunName) -> None:
        cached = self._runs.cache.peek(name)
        if cached is not None and self._next_alarm.get(cached) == when and not cached.corruption:
            del self._next_alarm[cached]
            try:
                self._runs.apply(cached, deadlines.fire)
            except Exception:
                log.exception("A timer of workflow %r failed", name.workflow_id, extra=log_fields(*name[1:]))

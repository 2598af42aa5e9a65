"""Fires the deadlines of the runs that are in memory."""

import asyncio
import heapq
import logging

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

    async def run(self) -> None:
        while True:
            now = self._runs.clock.now()
            for _ in range(_RUNS_PER_TURN):
                # Most runs end before their alarm. Such an alarm is dropped early, so that nothing wakes up for it.
                if not self._alarms or (self._alarms[0][0] > now and self._awaiting_run(*self._alarms[0])):
                    await self._runs.clock.wait(self._earlier, self._alarms[0][0] if self._alarms else None)
                    break
                self._fire(*heapq.heappop(self._alarms))
            else:
                await asyncio.sleep(0)

    def arm(self, cached: CachedRun) -> None:
        when = deadlines.earliest(cached.run)
        # A later deadline needs no entry: the earlier alarm finds nothing due, and arms the next.
        if when and not 0 < cached.next_alarm <= when:
            cached.next_alarm = when
            if not self._alarms or when < self._alarms[0][0]:
                self._earlier.set()
            heapq.heappush(self._alarms, (when, cached.name))

    def _awaiting_run(self, when: int, name: RunName) -> CachedRun | None:
        """The run, if it still needs this alarm."""
        cached = self._runs.cache.peek(name)
        if cached is None or cached.next_alarm != when or cached.run.close is not None or cached.corruption:
            return None
        return cached

    def _fire(self, when: int, name: RunName) -> None:
        if cached := self._awaiting_run(when, name):
            cached.next_alarm = 0
            try:
                self._runs.apply(cached, deadlines.fire)
            except Exception:
                log.exception("A timer of workflow %r failed", name.workflow_id, extra=log_fields(*name[1:]))

"""Writes runs' summaries for the read model, and moves idle runs out of memory."""

import asyncio
import bisect
import itertools

from perdure_controller.host.residents import Resident
from perdure_controller.host.runs import Runs
from perdure_controller.machine import sessions

TICK_SECONDS = 0.1
_IDLE_SECONDS = 5
_CLOSED_IDLE_SECONDS = 0.5
# With more runs than this in memory, they leave it as soon as they pause.
_CAPACITY = 2000
_CROWDED_IDLE_SECONDS = 0.1
_RUNS_PER_TURN = 250
_RECENT_BYTES = 256 << 10


class Housekeeping:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._cache = runs.cache
        self._loop = asyncio.get_running_loop()
        # A run that closes within a tick has one summary written, with its last record.
        self._stale: dict[Resident, None] = {}
        self._ripe: dict[Resident, None] = {}
        runs.on_published.append(self._after_commit)
        runs.cache.on_loaded.append(self._after_commit)

    async def tick(self) -> None:
        ripe, self._ripe, self._stale = self._ripe, self._stale, {}
        for resident in ripe:
            if resident.summary_stale and resident.is_current_copy:
                resident.summary_wanted = True
                self._runs.write(resident)
        while self._sweep():
            await asyncio.sleep(0)

    def _after_commit(self, resident: Resident) -> None:
        if resident.purged:
            if resident.erased and resident.is_current_copy:
                self._cache.evict(resident)
            return
        if resident.summary_stale:
            self._stale[resident] = None
        if resident.recent_bytes > _RECENT_BYTES and not resident.archived:
            _trim(resident)
        # It has just been written out for being idle.
        if resident.resting and self._loop.time() - resident.used_at >= self._idle_seconds():
            self._retire(resident)

    def _idle_seconds(self) -> float:
        return _CROWDED_IDLE_SECONDS if len(self._cache.residents) > _CAPACITY else _IDLE_SECONDS

    def _sweep(self) -> bool:
        """Says whether there is more to do."""
        now, idle = self._loop.time(), self._idle_seconds()
        unused_since = now - min(idle, _CLOSED_IDLE_SECONDS)
        oldest = itertools.takewhile(lambda resident: resident.used_at <= unused_since, self._cache.residents)
        ready = (
            resident
            for resident in oldest
            if resident not in resident.workflow.changed
            and not resident.workflow.committing
            and (resident.run.close is not None or resident.used_at <= now - idle)
        )
        batch = list(itertools.islice(ready, _RUNS_PER_TURN))
        for resident in batch:
            self._retire(resident)
        return len(batch) == _RUNS_PER_TURN

    def _retire(self, resident: Resident) -> None:
        run, workflow = resident.run, resident.workflow
        if workflow.users or resident.being_paged:
            self._cache.touch(resident)
            return
        if (resident.fault or resident.archived) and not (workflow.changed or workflow.committing):
            self._cache.evict(resident)
            return
        in_use = (
            run.outbox
            or run.progress.HasField("purge")
            or run.queries
            or run.pages
            or run.held
            or (run.admitted and workflow.waiters)
            or sessions.holders(run)
        )
        if in_use or workflow.changed or workflow.committing or resident.cannot_rest_at == run.progress.transitions:
            self._cache.touch(resident)
        elif resident.resting:
            self._cache.evict(resident)
        else:
            resident.resting = True
            self._runs.write(resident)


def _trim(resident: Resident) -> None:
    """Keeps what the next sticky task needs, and what is not in the store yet."""
    run = resident.run
    keep_from = min(run.progress.previous_started_event_id + 1, resident.durable_event_id)
    if (count := bisect.bisect(resident.recent, (keep_from + 1,)) - 1) > 0:
        resident.recent_bytes -= sum(len(each.body) for each in resident.recent[:count])
        del resident.recent[:count]

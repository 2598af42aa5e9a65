"""Writes runs' summaries for the read model, and moves idle runs out of memory."""

import asyncio
import bisect
import itertools

from perdure_controller.machine import sessions
from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.runs import Runs

TICK_SECONDS = 0.1
_IDLE_SECONDS = 5
_CLOSED_IDLE_SECONDS = 0.5
# With more runs than this in memory, they leave it as soon as they pause.
_CAPACITY = 2000
_CROWDED_IDLE_SECONDS = 0.1
_RUNS_PER_TURN = 250
_RECENT_BYTES = 256 << 10


class Evictor:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._cache = runs.cache
        self._loop = asyncio.get_running_loop()
        # A run that closes within a tick has one summary written, with its last record.
        self._stale: dict[CachedRun, None] = {}
        self._ripe: dict[CachedRun, None] = {}
        runs.on_published.append(self._after_commit)
        runs.cache.on_loaded.append(self._after_commit)

    async def tick(self) -> None:
        ripe, self._ripe, self._stale = self._ripe, self._stale, {}
        for cached in ripe:
            if cached.summary_stale and cached.is_current_copy:
                cached.summary_wanted = True
                self._runs.write(cached)
        while self._sweep():
            await asyncio.sleep(0)

    def _after_commit(self, cached: CachedRun) -> None:
        if cached.purged:
            if cached.erased and cached.is_current_copy:
                self._cache.evict(cached)
            return
        if cached.summary_stale:
            self._stale[cached] = None
        if cached.recent_bytes > _RECENT_BYTES and not cached.archived:
            _trim(cached)
        # It has just been written out for being idle.
        if cached.passivated and self._loop.time() - cached.used_at >= self._idle_seconds():
            self._evict_or_passivate(cached)

    def _idle_seconds(self) -> float:
        return _CROWDED_IDLE_SECONDS if len(self._cache.cached_runs) > _CAPACITY else _IDLE_SECONDS

    def _sweep(self) -> bool:
        """Says whether there is more to do."""
        now, idle = self._loop.time(), self._idle_seconds()
        unused_since = now - min(idle, _CLOSED_IDLE_SECONDS)
        oldest = itertools.takewhile(lambda cached: cached.used_at <= unused_since, self._cache.cached_runs)
        ready = (
            cached
            for cached in oldest
            if cached not in cached.workflow.changed
            and not cached.workflow.committing
            and (cached.run.close is not None or cached.used_at <= now - idle)
        )
        batch = list(itertools.islice(ready, _RUNS_PER_TURN))
        for cached in batch:
            self._evict_or_passivate(cached)
        return len(batch) == _RUNS_PER_TURN

    def _evict_or_passivate(self, cached: CachedRun) -> None:
        run, workflow = cached.run, cached.workflow
        if workflow.users or cached.being_paged:
            self._cache.touch(cached)
            return
        if (cached.corruption or cached.archived) and not (workflow.changed or workflow.committing):
            self._cache.evict(cached)
            return
        in_use = (
            run.outbox
            or run.progress.HasField("purge")
            or run.queries
            or run.pages
            or run.held_back
            or (run.admitted and workflow.waiters)
            or sessions.holders(run)
        )
        if in_use or workflow.changed or workflow.committing or cached.cannot_passivate_at == run.progress.transitions:
            self._cache.touch(cached)
        elif cached.passivated:
            self._cache.evict(cached)
        else:
            cached.passivated = True
            self._runs.write(cached)


def _trim(cached: CachedRun) -> None:
    """Keeps what the next sticky task needs, and what is not in the store yet."""
    run = cached.run
    keep_from = min(run.progress.previous_started_event_id + 1, cached.durable_event_id)
    if (count := bisect.bisect(cached.recent, (keep_from + 1,)) - 1) > 0:
        cached.recent_bytes -= sum(len(each.body) for each in cached.recent[:count])
        del cached.recent[:count]

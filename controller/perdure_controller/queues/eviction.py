"""Bounds the cache: passivates idle runs, evicts them once that is durable, and trims the events of the others."""

import asyncio
import itertools
from weakref import WeakKeyDictionary

from perdure_controller.machine import sessions
from perdure_controller.shard.cached_run import CachedRun, Phase, Trigger, count_up_to
from perdure_controller.shard.page_cache import PageCache
from perdure_controller.shard.runs import Runs

TICK_SECONDS = 0.1
_IDLE_SECONDS = 5
_CLOSED_IDLE_SECONDS = 0.5
# While the cache is over its capacity.
_CROWDED_IDLE_SECONDS = 0.1
_RUNS_PER_TURN = 250


class Evictor:
    def __init__(self, runs: Runs, pages: PageCache) -> None:
        self._pages = pages
        self._runs = runs
        self._cache = runs.cache
        self._loop = asyncio.get_running_loop()
        # A run with too many index entries is not tried again until this count of its transitions has changed.
        self._refused_at = WeakKeyDictionary[CachedRun, int]()

    async def tick(self) -> None:
        while self._sweep():
            await asyncio.sleep(0)

    def note_refusal(self, cached: CachedRun) -> None:
        if cached.run.record is None:
            self._refused_at[cached] = cached.run.transitions

    def review(self, cached: CachedRun) -> None:
        if cached.purged:
            if cached.phase is Phase.DELETED and cached.is_still_cached:
                self._cache.evict(cached)
            return
        # The database and the archive give out a run only whole.
        if cached.recent_bytes > self._runs.tuning.recent_event_bytes and not (cached.archived or cached.moved):
            _trim(cached)
        if cached.passivated and self._loop.time() - cached.used_at >= self._idle_seconds():
            self._evict_or_passivate(cached)

    def _idle_seconds(self) -> float:
        is_crowded = len(self._cache.cached_runs) > self._runs.tuning.cached_runs
        return _CROWDED_IDLE_SECONDS if is_crowded else _IDLE_SECONDS

    def _sweep(self) -> bool:
        """Returns whether more runs may be idle."""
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
        if workflow.pins or cached in self._pages:
            self._cache.touch(cached)
            return
        is_dirty = workflow.changed or workflow.committing
        if (cached.corruption or cached.archived) and not is_dirty and workflow.logged is not cached:
            self._cache.evict(cached)
            return
        in_use = (
            run.outbox
            or run.progress.HasField("purge")
            or cached.awaits_handoff
            or run.queries
            or run.pages
            or run.held_back
            or (run.admitted and workflow.waiters)
            or sessions.holders(run)
        )
        if in_use or is_dirty or self._refused_at.get(cached) == run.transitions:
            self._cache.touch(cached)
        elif cached.passivated:
            self._cache.evict(cached)
        else:
            cached.advance_phase(Trigger.IDLE)
            self._runs.write(cached)


def _trim(cached: CachedRun) -> None:
    """Keeps what the next sticky task needs, and what is not in the run's own keys yet."""
    run = cached.run
    keep_from = min(run.previous_started_event_id + 1, cached.stored_end_id)
    count = count_up_to(cached.recent, keep_from) - 1
    if count > 0:
        cached.recent_bytes -= sum(len(each.body) for each in cached.recent[:count])
        del cached.recent[:count]

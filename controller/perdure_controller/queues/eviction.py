"""Bounds the cache: passivates idle runs, evicts them once that is durable, and trims the events of the others."""

import asyncio
import functools
import itertools
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from perdure_controller.machine import sessions, workflow_tasks
from perdure_controller.machine.state import Run
from perdure_controller.shard.cached_run import CachedRun, Phase, Trigger, count_up_to
from perdure_controller.shard.page_cache import PageCache
from perdure_controller.shard.runs import Runs
from perdure_protocol.util.units import SECOND

TICK_SECONDS = 0.1
_IDLE_SECONDS = 5
_CLOSED_IDLE_SECONDS = 0.5
# For as many of the least recently used runs as the cache has too many.
_CROWDED_IDLE_SECONDS = 0.1
_RUNS_PER_TURN = 250
# A task queue is moving if one of its runs has got on within this time.
_MOVING_SECONDS = 1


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
        batch = list(itertools.islice(self._idle_runs(), _RUNS_PER_TURN))
        moving_queues = functools.cache(self._moving_queues)
        for cached, is_excess in batch:
            may_stay = not (is_excess or cached.passivated) and workflow_tasks.is_waiting(cached.run)
            if may_stay and _queue(cached.run) in moving_queues():
                # Its turn is coming, and passivating it now would cost a snapshot, a load and two checkpoints.
                self._cache.touch(cached)
            else:
                self._evict_or_passivate(cached)
        return len(batch) == _RUNS_PER_TURN

    def _idle_runs(self) -> Iterator[tuple[CachedRun, bool]]:
        """Each with whether the cache has no room for it."""
        now, excess = self._loop.time(), len(self._cache.cached_runs) - self._runs.tuning.cached_runs
        for place, cached in enumerate(self._cache.cached_runs):
            idle, is_excess = now - cached.used_at, place < excess
            if idle < (_CROWDED_IDLE_SECONDS if is_excess else min(_IDLE_SECONDS, _CLOSED_IDLE_SECONDS)):
                return
            is_due = is_excess or cached.run.close is not None or idle >= _IDLE_SECONDS
            if is_due and cached not in cached.workflow.changed and not cached.workflow.committing:
                yield cached, is_excess

    def _moving_queues(self) -> set[tuple[str, str]]:
        since = self._runs.clock.now() - _MOVING_SECONDS * SECOND
        runs = (cached.run for cached in self._cache.cached_runs)
        return {_queue(run) for run in runs if run.previous_started_event_id and run.changed_at > since}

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


def _queue(run: Run) -> tuple[str, str]:
    return run.namespace, run.task_queue


def _trim(cached: CachedRun) -> None:
    """Keeps what the next sticky task needs, and what is not in the run's own keys yet."""
    run = cached.run
    keep_from = min(run.previous_started_event_id + 1, cached.stored_end_id)
    count = count_up_to(cached.recent, keep_from) - 1
    if count > 0:
        cached.recent_bytes -= sum(len(each.body) for each in cached.recent[:count])
        del cached.recent[:count]

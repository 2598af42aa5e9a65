"""Takes finished runs from the commit log to the database, so that a short run never gets keys in the store.

A run leaves the log only once the database has it. Until then a crash replays it into the store, like any other.
"""

import asyncio
from functools import partial

from perdure_cluster.store.interface import Delete, Write, prefix_end
from perdure_controller.shard import checkpoint
from perdure_controller.shard.cached_run import CachedRun, PendingMove
from perdure_controller.shard.runs import Runs
from perdure_controller.storage import values
from perdure_controller.storage.finished import FinishedRun, FinishedRuns

TICK_SECONDS = 0.05


class HandoffQueue:
    def __init__(self, runs: Runs, finished: FinishedRuns) -> None:
        self._runs = runs
        self._finished = finished
        # Each run with the version at which it was seen to be finished and durable.
        self._waiting: dict[CachedRun, int] = {}
        self._lock = asyncio.Lock()

    def enqueue(self, cached: CachedRun) -> None:
        if cached.awaits_handoff and cached.run.record is None:
            self._waiting[cached] = cached.run.version

    async def flush(self) -> None:
        async with self._lock:
            waiting, self._waiting = self._waiting, {}
            batch = {cached: version for cached, version in waiting.items() if _is_unchanged(cached, version)}
            if not batch:
                return
            try:
                refused = await self._finished.store([_as_finished(cached) for cached in batch])
                for cached, version in batch.items():
                    if cached.run.run_id not in refused and cached.workflow.logged is cached:
                        cached.move = PendingMove(_deletions(cached), partial(_is_unchanged, cached, version))
            finally:
                # A run that the database has not taken gets its keys instead.
                for cached in batch:
                    if cached.workflow.logged is cached:
                        self._runs.committer.checkpoint(cached.workflow)


def _is_unchanged(cached: CachedRun, version: int) -> bool:
    workflow, run = cached.workflow, cached.run
    if workflow.logged is not cached or workflow.dropped or cached.purged:
        return False
    is_id_changing = workflow.current_execution_changed or workflow.receipts.unsaved
    return run.version == version and run.record is None and not is_id_changing


def _as_finished(cached: CachedRun) -> FinishedRun:
    workflow, run = cached.workflow, cached.run
    bodies = [each.body for each in cached.recent] + [each.body for each in values.after_last_event(cached.unstored)]
    current_execution = workflow.current_execution.SerializeToString() if workflow.current_execution else None
    return FinishedRun(
        workflow.shard, run.namespace, checkpoint.listed_summary(run), values.pack(bodies), current_execution
    )


def _deletions(cached: CachedRun) -> list[Write]:
    """The keys that earlier checkpoints gave the run and its workflow id."""
    deletions: list[Write] = []
    if cached.workflow.has_keys:
        deletions.append(Delete(cached.workflow.keys.current_execution))
    if cached.stored_end_id > 1:
        keys = cached.keys
        deletions += [Delete(keys.prefix, prefix_end(keys.prefix)), Delete(keys.active), Delete(keys.summary)]
    return deletions

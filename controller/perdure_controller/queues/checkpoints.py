"""Moves runs that stay open out of the commit log, so that its old entries can be deleted."""

from perdure_cluster.store.space import SpaceMonitor
from perdure_controller.shard.runs import Runs

TICK_SECONDS = 0.1


class CheckpointQueue:
    def __init__(self, runs: Runs, space: SpaceMonitor) -> None:
        self._runs = runs
        self._space = space

    async def tick(self) -> None:
        # A checkpoint that fails would drop the run from memory, where it can still be read.
        if not self._space.alarmed:
            for workflow in self._runs.log.overdue():
                self._runs.committer.checkpoint(workflow)

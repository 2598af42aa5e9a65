"""Has the summaries of changed runs written, which Frontend's read model is built from."""

from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.runs import Runs

# Long enough for a short run to close first, even on a busy host: an open run's summary takes a checkpoint.
TICK_SECONDS = 0.25


class VisibilityQueue:
    """A summary waits for a whole tick, so a run that closes sooner has only one, written with its last record."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._new: dict[CachedRun, None] = {}
        self._due: dict[CachedRun, None] = {}

    def enqueue(self, cached: CachedRun) -> None:
        if cached.summary_changes and not cached.purged:
            self._new[cached] = None

    async def tick(self) -> None:
        due, self._due, self._new = self._due, self._new, {}
        for cached in due:
            # The commit that passivates a run writes its summary, and a handoff takes it to the database.
            is_written_anyway = cached.passivated or cached.awaits_handoff
            if cached.summary_changes and cached.is_still_cached and not is_written_anyway:
                cached.summary_wanted = True
                self._runs.write(cached)

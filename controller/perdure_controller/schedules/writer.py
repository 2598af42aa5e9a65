"""Commits the changes of schedules, in the same fenced transactions as those of runs."""

import asyncio
from collections.abc import Callable, Sequence

from perdure_cluster.store.interface import Write
from perdure_controller.shard.committer import Committer
from perdure_protocol.errors import Moved


class ScheduleWriter:
    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._pending: dict[asyncio.Future[None], None] = {}

    async def commit(self, writes: Sequence[Write], still_owned: Callable[[], bool]) -> None:
        """With no writes, checks that this host still owns its shards."""
        # Checked here too, since the committer of a host that is closing would never answer.
        if not still_owned():
            raise Moved("The schedule's shard has moved.")
        done = self._committer.submit(writes, still_owned)
        self._pending[done] = None
        try:
            await done
        finally:
            del self._pending[done]

    def close(self) -> None:
        """Cancels the callers who are waiting, since the committer is about to stop."""
        for done in self._pending:
            done.cancel()

"""Group commit: whatever is ready, from all of a host's shards, goes in one fenced transaction."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from perdure_cluster.store import BATCH_BYTES, BATCH_OPERATIONS
from perdure_cluster.tenure import ShardTenure
from perdure_controller.host.residents import Resident, Workflow
from perdure_controller.storage.values import Writes
from perdure_protocol.errors import CallError, Moved, Unavailable

log = logging.getLogger(__name__)

# Enough turns of the event loop for a new task to reach a waiting poller in this process, and for its start to come
# back and join the commit that schedules it.
_GATHERING_TURNS = 3


class Sealed(NamedTuple):
    workflow: Workflow
    writes: Writes
    # Each run that is written, with the id after its last event.
    runs: list[tuple[Resident, int]]
    confirming: list[asyncio.Future[None]]


class Committer:
    """One transaction is in flight at a time, so a run's records cannot be reordered. The next fills meanwhile."""

    def __init__(
        self,
        tenure: ShardTenure,
        seal: Callable[[Workflow, str], Writes],
        published: Callable[[Sealed], None],
        failed: Callable[[Workflow, Unavailable], None],
    ) -> None:
        self._tenure = tenure
        self._seal = seal
        self._published = published
        self._failed = failed
        self._ready: dict[Workflow, None] = {}
        self._held_over: Sealed | None = None
        self._work = asyncio.Event()

    def include(self, workflow: Workflow) -> None:
        """Puts the workflow in the next transaction. With nothing to write, that still checks the fence."""
        self._ready[workflow] = None
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            for _ in range(_GATHERING_TURNS):
                await asyncio.sleep(0)
            async with self._tenure.lock:
                batch = self._pack()
                if not self._ready and not self._held_over:
                    self._work.clear()
                if batch:
                    await self._commit(batch)

    def _pack(self) -> list[Sealed]:
        batch: list[Sealed] = []
        operations = size = 0
        if self._held_over:
            first, self._held_over = self._held_over, None
            if first.workflow.dropped is None and first.writes.epoch == self._tenure.epoch:
                batch.append(first)
                operations, size = len(first.writes.published), first.writes.size
            else:
                self._fail(first, first.workflow.dropped or Unavailable("The store failed a commit."))
        ready, self._ready = self._ready, {}
        for workflow in ready:
            if workflow.dropped:
                continue
            if self._held_over or workflow.committing:
                self._ready[workflow] = None
            elif sealed := self._take(workflow):
                operations += len(sealed.writes.published)
                size += sealed.writes.size
                if batch and (operations > BATCH_OPERATIONS or size > BATCH_BYTES):
                    self._held_over = sealed
                else:
                    batch.append(sealed)
        return batch

    def _take(self, workflow: Workflow) -> Sealed | None:
        try:
            writes = self._seal(workflow, self._tenure.epoch)
        except Exception:
            log.exception("Could not write workflow %r", workflow.id)
            self._failed(workflow, Unavailable("The workflow's changes could not be written."))
            return None
        runs = [(resident, resident.run.next_event_id) for resident in workflow.changed]
        sealed = Sealed(workflow, writes, runs, workflow.confirming)
        workflow.changed, workflow.confirming, workflow.committing = {}, [], True
        return sealed

    async def _commit(self, batch: list[Sealed]) -> None:
        try:
            for sealed in batch:
                for chunk in sealed.writes.staged:
                    await self._tenure.commit(chunk)
            await self._tenure.commit([write for sealed in batch for write in sealed.writes.published])
        except Exception as error:
            if not isinstance(error, Moved):
                log.warning("A commit failed: %s", error, exc_info=not isinstance(error, CallError))
            failure = error if isinstance(error, Unavailable) else Unavailable(f"The commit failed: {error}")
            for sealed in batch:
                self._fail(sealed, failure)
            return
        for sealed in batch:
            sealed.workflow.committing = False
            for confirmed in sealed.confirming:
                if not confirmed.done():
                    confirmed.set_result(None)
            self._published(sealed)

    def _fail(self, sealed: Sealed, error: Unavailable) -> None:
        sealed.workflow.committing = False
        sealed.workflow.confirming += sealed.confirming
        self._failed(sealed.workflow, error)

"""Group commit: whatever is ready, from all of a host's shards, goes in one fenced transaction."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from perdure_cluster.ownership.shards import FENCED_BYTES, FENCED_OPERATIONS, ShardOwnership
from perdure_cluster.store.interface import Put, StoreFull
from perdure_controller.shard.cached_run import CachedRun, WorkflowEntry
from perdure_controller.storage.archive import Archive
from perdure_controller.storage.values import WriteSet
from perdure_protocol.errors import CallError, Moved, Unavailable
from perdure_protocol.util.background import Background
from perdure_protocol.util.logs import log_fields

log = logging.getLogger(__name__)

# Enough turns of the event loop for a new task to reach a waiting poller in this process, and for its start to come
# back and join the commit that schedules it.
_GATHERING_TURNS = 3
# A transaction costs this host and etcd as much as several transitions do. So when they follow one another with no
# pause and are still small, as with Temporal's unary calls, the next lingers for a multiple of the last one's time.
_SMALL_BATCH = 12
_LINGERING_FACTOR = 2
_MAX_LINGER_SECONDS = 0.008
_LINGER_STEP_SECONDS = 0.002


class PendingCommit(NamedTuple):
    workflow: WorkflowEntry
    writes: WriteSet
    # Each run that is written, with the id after its last event.
    runs: list[tuple[CachedRun, int]]
    durability_waiters: list[asyncio.Future[None]]


class Committer:
    """One transaction is in flight at a time, so a run's records cannot be reordered. The next fills meanwhile."""

    def __init__(
        self,
        ownership: ShardOwnership,
        archive: Archive | None,
        background: Background,
        build_writes: Callable[[WorkflowEntry, WriteSet], WriteSet],
        published: Callable[[PendingCommit], None],
        failed: Callable[[WorkflowEntry, Unavailable], None],
    ) -> None:
        # Called for a run that is about to be written as it leaves memory.
        self.before_resting: list[Callable[[CachedRun], None]] = []
        self._ownership = ownership
        self._archive = archive
        self._background = background
        self._build_writes = build_writes
        self._published = published
        self._failed = failed
        self._ready: OrderedDict[WorkflowEntry, None] = OrderedDict()
        # Sealed, and waiting for room in a transaction.
        self._held_over: deque[PendingCommit] = deque()
        self._work = asyncio.Event()

    def include(self, workflow: WorkflowEntry) -> None:
        """Puts the workflow in the next transaction. With nothing to write, that still checks the fence."""
        self._ready[workflow] = None
        self._work.set()

    async def run(self) -> None:
        now = asyncio.get_running_loop().time
        while True:
            await self._work.wait()
            for _ in range(_GATHERING_TURNS):
                await asyncio.sleep(0)
            async with self._ownership.lock:
                batch = self._pack()
                if not self._ready and not self._held_over:
                    self._work.clear()
                began = now()
                if batch:
                    await self._commit(batch)
            if len(batch) > 1 and self._ready and not self._held_over:
                ends = now() + min((now() - began) * _LINGERING_FACTOR, _MAX_LINGER_SECONDS)
                while len(self._ready) < _SMALL_BATCH and now() + _LINGER_STEP_SECONDS <= ends:
                    await asyncio.sleep(_LINGER_STEP_SECONDS)

    def _pack(self) -> list[PendingCommit]:
        batch: list[PendingCommit] = []
        operations = size = 0
        for pending in self._candidates():
            operations += len(pending.writes.published)
            size += pending.writes.size
            if batch and (operations > FENCED_OPERATIONS or size > FENCED_BYTES):
                self._held_over.appendleft(pending)
                break
            batch.append(pending)
        return batch

    def _candidates(self) -> Iterator[PendingCommit]:
        while self._held_over:
            pending = self._held_over.popleft()
            if pending.workflow.dropped:
                self._fail(pending, pending.workflow.dropped)
            else:
                yield pending
        while self._ready:
            workflow, _ = self._ready.popitem(last=False)
            # One that has a commit under way is included again when that ends.
            if workflow.dropped or workflow.committing or not (taken := self._take(workflow)):
                continue
            if taken.writes.blobs and self._archive:
                self._background.spawn(self._upload(self._archive, taken))
            else:
                yield taken

    async def _upload(self, archive: Archive, pending: PendingCommit) -> None:
        """Outside the lock, so that a slow archive holds up only the workflows that need it."""
        try:
            await asyncio.gather(*(archive.put(name, body) for name, body in pending.writes.blobs.items()))
        except Unavailable as error:
            self._fail(pending, error)
        else:
            self._held_over.append(pending)
            self._work.set()

    def _take(self, workflow: WorkflowEntry) -> PendingCommit | None:
        for cached in workflow.changed:
            for observer in self.before_resting if cached.passivated else ():
                observer(cached)
        try:
            writes = self._build_writes(workflow, WriteSet(self._ownership.epoch, self._archive is not None))
        except Exception:
            log.exception("Could not write a workflow", extra=log_fields(workflow.id))
            self._failed(workflow, Unavailable("The workflow's changes could not be written."))
            return None
        runs = [(cached, cached.run.next_event_id) for cached in workflow.changed]
        pending = PendingCommit(workflow, writes, runs, workflow.durability_waiters)
        workflow.changed, workflow.durability_waiters, workflow.committing = {}, [], True
        return pending

    async def _commit(self, batch: list[PendingCommit]) -> None:
        try:
            for pending in batch:
                for chunk in pending.writes.staged:
                    await self._ownership.commit(chunk)
            await self._ownership.commit([write for pending in batch for write in pending.writes.published])
        except Exception as error:
            if not isinstance(error, Moved):
                log.warning("A commit failed: %s", error, exc_info=not isinstance(error, CallError))
            failure = error if isinstance(error, Unavailable) else Unavailable(f"The commit failed: {error}")
            # A full store still takes reads and purges, which must not fail for the puts that they came with.
            is_for_puts = isinstance(error, StoreFull) and any(map(_has_puts, batch))
            spared = []
            for pending in batch:
                if is_for_puts and not _has_puts(pending):
                    spared.append(pending)
                else:
                    self._fail(pending, failure)
            if spared:
                await self._commit(spared)
            return
        for pending in batch:
            workflow = pending.workflow
            workflow.committing = False
            if workflow.changed or workflow.durability_waiters:
                self.include(workflow)
            for confirmed in pending.durability_waiters:
                if not confirmed.done():
                    confirmed.set_result(None)
            self._published(pending)

    def _fail(self, pending: PendingCommit, error: Unavailable) -> None:
        pending.workflow.committing = False
        pending.workflow.durability_waiters += pending.durability_waiters
        self._failed(pending.workflow, error)


def _has_puts(pending: PendingCommit) -> bool:
    return any(isinstance(write, Put) for write in pending.writes.published)

"""Group commit: whatever is ready, from all of a host's shards, goes in one fenced transaction."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from perdure_cluster.ownership.shards import FENCED_BYTES, ShardOwnership
from perdure_cluster.store.interface import Put, StoreFull, Write
from perdure_controller.shard.cached_run import CachedRun, DurabilityWaiter, WorkflowEntry
from perdure_controller.shard.checkpoint import Checkpoint, take_loggable
from perdure_controller.shard.commit_log import CHECKPOINT_OPERATIONS, CommitLog
from perdure_controller.storage.archive import Archive
from perdure_controller.storage.finished import FinishedRuns
from perdure_controller.storage.values import WriteSet
from perdure_protocol.errors import CallError, Moved, Unavailable
from perdure_protocol.tuning import Tuning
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
# The rest of a transaction is room for one more logged record, whose size is not known until it has been added.
_FULL_FRACTION = 0.8


class CommitListener(Protocol):
    def build_checkpoint(self, workflow: WorkflowEntry) -> Checkpoint: ...

    def checkpoint_stored(self, checkpoint: Checkpoint) -> None: ...

    def record_logged(self, cached: CachedRun, next_event_id: int) -> None: ...

    def fence_checked(self, workflow: WorkflowEntry) -> None: ...

    def drop(self, workflow: WorkflowEntry, error: Unavailable) -> None: ...


class _CheckpointCommit(Struct):
    writes: WriteSet
    checkpoint: Checkpoint
    durability_waiters: list[DurabilityWaiter]


class _DirectCommit(Struct):
    """Writes that belong to no workflow: a schedule's."""

    writes: WriteSet
    still_owned: Callable[[], bool]
    done: asyncio.Future[None]


_KeyedCommit = _CheckpointCommit | _DirectCommit


@dataclass(slots=True)
class _Batch:
    # The runs in the log's entry, each with its next event id.
    logged: list[tuple[CachedRun, int, list[DurabilityWaiter]]] = field(default_factory=list)
    # The workflows with nothing to write, which wait only for the check of the fence.
    unchanged: list[tuple[WorkflowEntry, list[DurabilityWaiter]]] = field(default_factory=list)
    keyed: list[_KeyedCommit] = field(default_factory=list)
    operations: int = 0
    size: int = 0
    is_full: bool = False

    def __len__(self) -> int:
        return len(self.logged) + len(self.unchanged) + len(self.keyed)


class Committer:
    """One transaction is in flight at a time, so a run's records cannot be reordered. The next fills meanwhile."""

    def __init__(
        self,
        listener: CommitListener,
        ownership: ShardOwnership,
        commit_log: CommitLog,
        archive: Archive | None,
        finished: FinishedRuns | None,
        background: Background,
        tuning: Tuning,
    ) -> None:
        self._listener = listener
        self._ownership = ownership
        self._log = commit_log
        self._archive = archive
        self._finished = finished
        self._background = background
        self._tuning = tuning
        self._ready: OrderedDict[WorkflowEntry, None] = OrderedDict()
        self._direct: deque[_DirectCommit] = deque()
        # Built, and waiting for room in a transaction.
        self._held_over: deque[_KeyedCommit] = deque()
        self._work = asyncio.Event()

    def include(self, workflow: WorkflowEntry) -> None:
        """Puts the workflow in the next transaction. With nothing to write, that still checks the fence."""
        if not self._ready:
            self._work.set()
        self._ready[workflow] = None

    def postpone(self, workflow: WorkflowEntry) -> None:
        """Leaves the workflow out of transactions until it is included again."""
        self._ready.pop(workflow, None)

    def checkpoint(self, workflow: WorkflowEntry) -> None:
        """Has the workflow's next commit move its records from the log to its own keys."""
        workflow.checkpoint_wanted = True
        self.include(workflow)

    def submit(self, writes: Sequence[Write], still_owned: Callable[[], bool]) -> asyncio.Future[None]:
        """Commits writes in the order of the calls. Cancelling the future withdraws them, unless they are in flight."""
        pending = _DirectCommit(WriteSet("", False, self._tuning), still_owned, asyncio.Future())
        pending.writes.extend(writes)
        self._direct.append(pending)
        self._work.set()
        return pending.done

    async def run(self) -> None:
        now = asyncio.get_running_loop().time
        while True:
            await self._work.wait()
            for _ in range(_GATHERING_TURNS):
                await asyncio.sleep(0)
            async with self._ownership.lock:
                batch = self._pack()
                if not (self._ready or self._direct or self._held_over):
                    self._work.clear()
                began = now()
                if batch:
                    await self._commit(batch)
            if len(batch) > 1 and self._ready and not self._held_over:
                ends = now() + min((now() - began) * _LINGERING_FACTOR, _MAX_LINGER_SECONDS)
                while len(self._ready) < _SMALL_BATCH and now() + _LINGER_STEP_SECONDS <= ends:
                    await asyncio.sleep(_LINGER_STEP_SECONDS)

    def _pack(self) -> _Batch:
        self._log.begin()
        batch = _Batch()
        while self._held_over and not batch.is_full:
            self._add_if_valid(batch, self._held_over.popleft())
        # The two kinds take turns, so that a burst of schedules does not hold up runs.
        while (self._ready or self._direct) and not batch.is_full:
            if self._direct:
                self._add_if_valid(batch, self._direct.popleft())
            if self._ready and not batch.is_full:
                workflow, _ = self._ready.popitem(last=False)
                # A workflow that has a commit under way is included again when that commit ends.
                if workflow.dropped or workflow.committing:
                    continue
                try:
                    self._add_workflow(batch, workflow)
                except Exception:
                    log.exception("Could not write a workflow", extra=log_fields(workflow.id))
                    self._listener.drop(workflow, Unavailable("The workflow's changes could not be written."))
        return batch

    def _add_workflow(self, batch: _Batch, workflow: WorkflowEntry) -> None:
        waiters = workflow.durability_waiters
        if self._log.has_room and (cached := take_loggable(workflow, self._finished)):
            batch.size += self._log.append(cached)
            batch.is_full = batch.size > FENCED_BYTES * _FULL_FRACTION
            batch.logged.append((cached, cached.run.next_event_id, waiters))
        elif workflow.has_changes:
            checkpoint = self._listener.build_checkpoint(workflow)
            if workflow.logged:
                # The log's entry names the run that this checkpoint strikes from it.
                checkpoint.writes.size += len(workflow.logged.keys.path)
            pending = _CheckpointCommit(checkpoint.writes, checkpoint, waiters)
            if pending.writes.blobs and self._archive:
                self._background.spawn(self._upload(self._archive, pending))
            else:
                self._add_keyed(batch, pending)
        else:
            batch.unchanged.append((workflow, waiters))
        workflow.durability_waiters, workflow.committing = [], True

    def _add_if_valid(self, batch: _Batch, pending: _KeyedCommit) -> None:
        error: Unavailable | None
        if isinstance(pending, _CheckpointCommit):
            error = pending.checkpoint.workflow.dropped
        elif pending.done.cancelled():
            return
        else:
            error = None if pending.still_owned() else Moved("The schedule's shard has moved.")
        if error:
            self._fail(pending, error)
        else:
            self._add_keyed(batch, pending)

    def _add_keyed(self, batch: _Batch, pending: _KeyedCommit) -> None:
        operations, size = batch.operations + len(pending.writes.published), batch.size + pending.writes.size
        if batch.size and (operations > CHECKPOINT_OPERATIONS or size > FENCED_BYTES):
            self._held_over.appendleft(pending)
            batch.is_full = True
        else:
            batch.keyed.append(pending)
            batch.operations, batch.size = operations, size
            batch.is_full = size > FENCED_BYTES * _FULL_FRACTION

    async def _upload(self, archive: Archive, pending: _CheckpointCommit) -> None:
        """Runs outside the lock, so that a slow archive holds up only the workflows that need it."""
        try:
            await asyncio.gather(*(archive.put(name, body) for name, body in pending.writes.blobs.items()))
        except Unavailable as error:
            self._fail(pending, error)
        else:
            self._held_over.append(pending)
            self._work.set()

    async def _commit(self, batch: _Batch) -> None:
        writes: list[Write] = []
        checkpointed = []
        try:
            for pending in batch.keyed:
                for chunk in pending.writes.staged:
                    await self._ownership.commit(chunk)
                writes += pending.writes.published
                if isinstance(pending, _CheckpointCommit):
                    checkpointed.append(pending.checkpoint.workflow)
            await self._log.commit(writes, checkpointed)
        except Exception as error:
            if not isinstance(error, Moved):
                log.warning("A commit failed: %s", error, exc_info=not isinstance(error, CallError))
            if spared := self._fail_batch(batch, error):
                self._log.begin()
                await self._commit(spared)
            return
        listener = self._listener
        for cached, next_event_id, waiters in batch.logged:
            self._succeed(cached.workflow, waiters, listener.record_logged, cached, next_event_id)
        for workflow, waiters in batch.unchanged:
            self._succeed(workflow, waiters, listener.fence_checked, workflow)
        for pending in batch.keyed:
            if isinstance(pending, _CheckpointCommit):
                stored = pending.checkpoint
                self._succeed(stored.workflow, pending.durability_waiters, listener.checkpoint_stored, stored)
            elif not pending.done.done():
                pending.done.set_result(None)

    def _succeed(
        self, workflow: WorkflowEntry, waiters: list[DurabilityWaiter], mark: Callable[..., None], *arguments: object
    ) -> None:
        workflow.committing = False
        if workflow.changed or workflow.durability_waiters or workflow.checkpoint_wanted:
            self.include(workflow)
        try:
            if workflow.dropped:
                self._listener.drop(workflow, workflow.dropped)
            else:
                mark(*arguments)
        finally:
            for waiter in waiters:
                waiter(None)

    def _fail_batch(self, batch: _Batch, error: Exception) -> _Batch:
        """Returns the part to try again. A full store still takes reads and purges, whatever shared their batch."""
        spares = isinstance(error, StoreFull) and (batch.logged or any(map(_has_puts, batch.keyed)))
        spared = _Batch()
        for cached, _, waiters in batch.logged:
            self._fail_workflow(cached.workflow, waiters, error)
        for pending in batch.keyed:
            if spares and not _has_puts(pending):
                spared.keyed.append(pending)
            else:
                self._fail(pending, error)
        if spares:
            spared.unchanged = batch.unchanged
        else:
            for workflow, waiters in batch.unchanged:
                self._fail_workflow(workflow, waiters, error)
        return spared

    def _fail(self, pending: _KeyedCommit, error: Exception) -> None:
        if isinstance(pending, _CheckpointCommit):
            self._fail_workflow(pending.checkpoint.workflow, pending.durability_waiters, error)
        elif not pending.done.done():
            pending.done.set_exception(error)

    def _fail_workflow(self, workflow: WorkflowEntry, waiters: list[DurabilityWaiter], error: Exception) -> None:
        workflow.committing = False
        workflow.durability_waiters += waiters
        failure = error if isinstance(error, Unavailable) else Unavailable(f"The commit failed: {error}")
        self._listener.drop(workflow, failure)


def _has_puts(pending: _KeyedCommit) -> bool:
    # Striking a run from the log takes an entry.
    is_logged = isinstance(pending, _CheckpointCommit) and pending.checkpoint.workflow.logged is not None
    return is_logged or any(isinstance(write, Put) for write in pending.writes.published)

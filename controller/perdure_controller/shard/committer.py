"""Group commit: whatever is ready, from all of a host's shards, goes in one fenced transaction."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from perdure_cluster.ownership.shards import FENCED_BYTES, FENCED_OPERATIONS, ShardOwnership
from perdure_cluster.store.interface import Put, StoreFull, Write
from perdure_controller.shard.cached_run import DurabilityWaiter, WorkflowEntry
from perdure_controller.shard.mutation import Mutation
from perdure_controller.storage.archive import Archive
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


class _WorkflowCommit(NamedTuple):
    writes: WriteSet
    mutation: Mutation
    durability_waiters: list[DurabilityWaiter]


class _DirectCommit(NamedTuple):
    """Writes that belong to no workflow: a schedule's."""

    writes: WriteSet
    still_owned: Callable[[], bool]
    done: asyncio.Future[None]


_Commit = _WorkflowCommit | _DirectCommit


class Committer:
    """One transaction is in flight at a time, so a run's records cannot be reordered. The next fills meanwhile."""

    def __init__(
        self,
        ownership: ShardOwnership,
        archive: Archive | None,
        background: Background,
        tuning: Tuning,
        build: Callable[[WorkflowEntry], Mutation],
        committed: Callable[[Mutation], None],
        failed: Callable[[WorkflowEntry, Unavailable], None],
    ) -> None:
        self._ownership = ownership
        self._archive = archive
        self._background = background
        self._tuning = tuning
        self._build = build
        self._committed = committed
        self._failed = failed
        self._ready: OrderedDict[WorkflowEntry, None] = OrderedDict()
        self._direct: deque[_DirectCommit] = deque()
        # Built, and waiting for room in a transaction.
        self._held_over: deque[_Commit] = deque()
        self._work = asyncio.Event()

    def include(self, workflow: WorkflowEntry) -> None:
        """Puts the workflow in the next transaction. With nothing to write, that still checks the fence."""
        self._ready[workflow] = None
        self._work.set()

    def postpone(self, workflow: WorkflowEntry) -> None:
        """Leaves the workflow out of transactions until it is included again."""
        self._ready.pop(workflow, None)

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

    def _pack(self) -> list[_Commit]:
        batch: list[_Commit] = []
        operations = size = 0
        for pending in self._candidates():
            operations += len(pending.writes.published)
            size += pending.writes.size
            if batch and (operations > FENCED_OPERATIONS or size > FENCED_BYTES):
                self._held_over.appendleft(pending)
                break
            batch.append(pending)
        return batch

    def _candidates(self) -> Iterator[_Commit]:
        while self._held_over:
            pending = self._held_over.popleft()
            if self._is_still_valid(pending):
                yield pending
        # The two kinds take turns, so that a burst of schedules does not hold up runs.
        while self._ready or self._direct:
            if self._direct:
                pending = self._direct.popleft()
                if self._is_still_valid(pending):
                    yield pending
            if self._ready and (taken := self._take_next()):
                if taken.writes.blobs and self._archive:
                    self._background.spawn(self._upload(self._archive, taken))
                else:
                    yield taken

    def _is_still_valid(self, pending: _Commit) -> bool:
        """Fails the commit if it is not."""
        error: Unavailable | None
        if isinstance(pending, _WorkflowCommit):
            error = pending.mutation.workflow.dropped
        elif pending.done.cancelled():
            return False
        else:
            error = None if pending.still_owned() else Moved("The schedule's shard has moved.")
        if error:
            self._fail(pending, error)
        return error is None

    async def _upload(self, archive: Archive, pending: _WorkflowCommit) -> None:
        """Runs outside the lock, so that a slow archive holds up only the workflows that need it."""
        try:
            await asyncio.gather(*(archive.put(name, body) for name, body in pending.writes.blobs.items()))
        except Unavailable as error:
            self._fail(pending, error)
        else:
            self._held_over.append(pending)
            self._work.set()

    def _take_next(self) -> _WorkflowCommit | None:
        workflow, _ = self._ready.popitem(last=False)
        # A workflow that has a commit under way is included again when that commit ends.
        if workflow.dropped or workflow.committing:
            return None
        try:
            mutation = self._build(workflow)
        except Exception:
            log.exception("Could not write a workflow", extra=log_fields(workflow.id))
            self._failed(workflow, Unavailable("The workflow's changes could not be written."))
            return None
        pending = _WorkflowCommit(mutation.writes, mutation, workflow.durability_waiters)
        workflow.durability_waiters, workflow.committing = [], True
        return pending

    async def _commit(self, batch: list[_Commit]) -> None:
        try:
            for pending in batch:
                for chunk in pending.writes.staged:
                    await self._ownership.commit(chunk)
            await self._ownership.commit([write for pending in batch for write in pending.writes.published])
        except Exception as error:
            if not isinstance(error, Moved):
                log.warning("A commit failed: %s", error, exc_info=not isinstance(error, CallError))
            # A full store still takes reads and purges, which must not fail because their batch had puts.
            is_for_puts = isinstance(error, StoreFull) and any(map(_has_puts, batch))
            spared = []
            for pending in batch:
                if is_for_puts and not _has_puts(pending):
                    spared.append(pending)
                else:
                    self._fail(pending, error)
            if spared:
                await self._commit(spared)
            return
        for pending in batch:
            if isinstance(pending, _DirectCommit):
                if not pending.done.done():
                    pending.done.set_result(None)
                continue
            workflow = pending.mutation.workflow
            workflow.committing = False
            if workflow.changed or workflow.durability_waiters:
                self.include(workflow)
            try:
                self._committed(pending.mutation)
            finally:
                for waiter in pending.durability_waiters:
                    waiter(None)

    def _fail(self, pending: _Commit, error: Exception) -> None:
        if isinstance(pending, _WorkflowCommit):
            workflow = pending.mutation.workflow
            workflow.committing = False
            workflow.durability_waiters += pending.durability_waiters
            failure = error if isinstance(error, Unavailable) else Unavailable(f"The commit failed: {error}")
            self._failed(workflow, failure)
        elif not pending.done.done():
            pending.done.set_exception(error)


def _has_puts(pending: _Commit) -> bool:
    return any(isinstance(write, Put) for write in pending.writes.published)

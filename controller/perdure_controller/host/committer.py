"""Group commit: whatever is ready, from all of a host's shards, goes in one fenced transaction."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from perdure_cluster.store import Put, StoreFull
from perdure_cluster.tenure import FENCED_BYTES, FENCED_OPERATIONS, ShardTenure
from perdure_controller.host.residents import Resident, Workflow
from perdure_controller.storage.archive import Archive
from perdure_controller.storage.values import Writes
from perdure_protocol.background import Background
from perdure_protocol.errors import CallError, Moved, Unavailable
from perdure_protocol.logs import about

log = logging.getLogger(__name__)

# Enough turns of the event loop for a new task to reach a waiting poller in this process, and for its start to come
# back and join the commit that schedules it.
_GATHERING_TURNS = 3
# A transaction costs this host and etcd as much as several transitions do. So when they follow one another with no
# pause and are still small, as with Temporal's unary calls, the next lingers for a multiple of the last one's time.
_SMALL_BATCH = 12
_LINGERING_FACTOR = 2
_LONGEST_LINGER_SECONDS = 0.008
_LINGER_STEP_SECONDS = 0.002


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
        archive: Archive | None,
        background: Background,
        seal: Callable[[Workflow, Writes], Writes],
        published: Callable[[Sealed], None],
        failed: Callable[[Workflow, Unavailable], None],
    ) -> None:
        # Called for a run that is about to be written as it leaves memory.
        self.before_resting: list[Callable[[Resident], None]] = []
        self._tenure = tenure
        self._archive = archive
        self._background = background
        self._seal = seal
        self._published = published
        self._failed = failed
        self._ready: OrderedDict[Workflow, None] = OrderedDict()
        # Sealed, and waiting for room in a transaction.
        self._held_over: deque[Sealed] = deque()
        self._work = asyncio.Event()

    def include(self, workflow: Workflow) -> None:
        """Puts the workflow in the next transaction. With nothing to write, that still checks the fence."""
        self._ready[workflow] = None
        self._work.set()

    async def run(self) -> None:
        now = asyncio.get_running_loop().time
        while True:
            await self._work.wait()
            for _ in range(_GATHERING_TURNS):
                await asyncio.sleep(0)
            async with self._tenure.lock:
                batch = self._pack()
                if not self._ready and not self._held_over:
                    self._work.clear()
                began = now()
                if batch:
                    await self._commit(batch)
            if len(batch) > 1 and self._ready and not self._held_over:
                ends = now() + min((now() - began) * _LINGERING_FACTOR, _LONGEST_LINGER_SECONDS)
                while len(self._ready) < _SMALL_BATCH and now() + _LINGER_STEP_SECONDS <= ends:
                    await asyncio.sleep(_LINGER_STEP_SECONDS)

    def _pack(self) -> list[Sealed]:
        batch: list[Sealed] = []
        operations = size = 0
        for sealed in self._candidates():
            operations += len(sealed.writes.published)
            size += sealed.writes.size
            if batch and (operations > FENCED_OPERATIONS or size > FENCED_BYTES):
                self._held_over.appendleft(sealed)
                break
            batch.append(sealed)
        return batch

    def _candidates(self) -> Iterator[Sealed]:
        while self._held_over:
            sealed = self._held_over.popleft()
            if sealed.workflow.dropped:
                self._fail(sealed, sealed.workflow.dropped)
            else:
                yield sealed
        while self._ready:
            workflow, _ = self._ready.popitem(last=False)
            # One that has a commit under way is included again when that ends.
            if workflow.dropped or workflow.committing or not (taken := self._take(workflow)):
                continue
            if taken.writes.blobs and self._archive:
                self._background.spawn(self._upload(self._archive, taken))
            else:
                yield taken

    async def _upload(self, archive: Archive, sealed: Sealed) -> None:
        """Outside the lock, so that a slow archive holds up only the workflows that need it."""
        try:
            await asyncio.gather(*(archive.put(name, body) for name, body in sealed.writes.blobs.items()))
        except Unavailable as error:
            self._fail(sealed, error)
        else:
            self._held_over.append(sealed)
            self._work.set()

    def _take(self, workflow: Workflow) -> Sealed | None:
        for resident in workflow.changed:
            for observer in self.before_resting if resident.resting else ():
                observer(resident)
        try:
            writes = self._seal(workflow, Writes(self._tenure.epoch, self._archive is not None))
        except Exception:
            log.exception("Could not write a workflow", extra=about(workflow.id))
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
            # A full store still takes reads and purges, which must not fail for the puts that they came with.
            is_for_puts = isinstance(error, StoreFull) and any(map(_has_puts, batch))
            spared = []
            for sealed in batch:
                if is_for_puts and not _has_puts(sealed):
                    spared.append(sealed)
                else:
                    self._fail(sealed, failure)
            if spared:
                await self._commit(spared)
            return
        for sealed in batch:
            workflow = sealed.workflow
            workflow.committing = False
            if workflow.changed or workflow.confirming:
                self.include(workflow)
            for confirmed in sealed.confirming:
                if not confirmed.done():
                    confirmed.set_result(None)
            self._published(sealed)

    def _fail(self, sealed: Sealed, error: Unavailable) -> None:
        sealed.workflow.committing = False
        sealed.workflow.confirming += sealed.confirming
        self._failed(sealed.workflow, error)


def _has_puts(sealed: Sealed) -> bool:
    return any(isinstance(write, Put) for write in sealed.writes.published)

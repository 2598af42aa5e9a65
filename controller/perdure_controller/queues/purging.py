"""Removes the runs that are marked for it. The mark is durable, so a purge that is interrupted goes on."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import NamedTuple
from weakref import WeakValueDictionary

from temporalio.api.enums.v1 import EventType

from perdure_cluster.store import Put
from perdure_controller.host.events import Events
from perdure_controller.host.residents import Resident
from perdure_controller.host.runs import Runs
from perdure_controller.machine.state import Run
from perdure_controller.storage.archive import HALF_PURGED, Archive
from perdure_controller.storage.layout import STATE, RunName, latest_archived, state_name
from perdure_protocol import repair_calls
from perdure_protocol.background import Background, persist
from perdure_protocol.endpoint import Routes
from perdure_protocol.errors import FailedPrecondition, NotFound
from perdure_protocol.proto.repair_pb2 import PurgeRequest

_CHILDREN_AT_ONCE = 32


class _Child(NamedTuple):
    namespace: str
    workflow_id: str
    parent_run_id: str


class Purger:
    def __init__(
        self, runs: Runs, events: Events, archive: Archive | None, routes: Routes, background: Background
    ) -> None:
        self._runs = runs
        self._events = events
        self._archive = archive
        self._routes = routes
        self._background = background
        self._purging: set[Resident] = set()
        self._turns: WeakValueDictionary[RunName, asyncio.Lock] = WeakValueDictionary()
        runs.on_published.append(self._look_at)
        runs.cache.on_loaded.append(self._look_at)

    async def run_ids(self, namespace: str, workflow_id: str) -> list[str]:
        workflow, _ = await self._runs.open(namespace, workflow_id, damaged_too=True)
        in_memory = list(workflow.runs)
        await self._runs.confirm(workflow)
        stored = await self._events.store.run_ids(workflow.keys, namespace, workflow_id)
        return list(dict.fromkeys(in_memory + stored))

    async def purge_children(self, resident: Resident, *, force: bool, dry_run: bool) -> int:
        children = await self._own_children(resident)
        slots = asyncio.Semaphore(_CHILDREN_AT_ONCE)

        async def purge(namespace: str, id: str, parent_run_id: str) -> int:
            request = PurgeRequest(
                namespace=namespace,
                workflow_id=id,
                parent_run_id=parent_run_id,
                recursive=True,
                force=force,
                dry_run=dry_run,
            )
            async with slots:
                return (await self._routes.history(namespace, id).call(repair_calls.PURGE, request)).runs

        return sum(await asyncio.gather(*(purge(*child) for child in children)))

    async def remove(self, resident: Resident, *, recursive: bool) -> None:
        """The run's own keys go last, since they are what leads to the rest."""
        if recursive:
            await self.purge_children(resident, force=True, dry_run=False)
        async with self.turn(resident.name):
            if self._archive:
                await self._empty_folder(self._archive, resident)
            await self._runs.erase(resident)

    def turn(self, name: RunName) -> asyncio.Lock:
        """Held while a run is packed, archived or removed, so that one of those cannot undo another."""
        return self._turns.setdefault(name, asyncio.Lock())

    async def _own_children(self, resident: Resident) -> list[_Child]:
        """A reset copies the events that start children. Such a child belongs to the latest run that has its event."""
        run = resident.run
        first_events: dict[_Child, int] = {}
        # A damaged run can be purged, but only with the children that can still be found.
        with contextlib.suppress(FailedPrecondition, NotFound):
            async for event in self._events.between(resident, 1, resident.durable_event_id):
                if event.event_type == EventType.EVENT_TYPE_START_CHILD_WORKFLOW_EXECUTION_INITIATED:
                    asked = event.start_child_workflow_execution_initiated_event_attributes
                    child = _Child(asked.namespace, asked.workflow_id, run.author_of(event.event_id))
                    first_events.setdefault(child, event.event_id)
        if first_events:
            async for later in self._later_runs(run):
                first_events = {
                    child: id for child, id in first_events.items() if later.author_of(id) != child.parent_run_id
                }
        return list(first_events)

    async def _later_runs(self, run: Run) -> AsyncIterator[Run]:
        """Those that may have copies of this run's events."""
        workflow, current = await self._runs.open(run.namespace, run.workflow_id, damaged_too=True)
        await self._runs.confirm(workflow)
        if current and current.run.run_id == run.run_id:
            return
        if current:
            yield current.run
        if run.progress.reset_run_id or run.is_copy:
            # Run ids sort by time.
            for run_id in await self.run_ids(run.namespace, run.workflow_id):
                if run_id > run.run_id:
                    with contextlib.suppress(NotFound):
                        yield (await self._runs.find(run.namespace, run.workflow_id, run_id, damaged_too=True)).run

    async def _empty_folder(self, archive: Archive, resident: Resident) -> None:
        latest = latest_archived(resident.run.namespace, resident.run.workflow_id)
        if await archive.get(latest) == resident.run.run_id.encode():
            await archive.delete([latest])
        names = await archive.names(resident.keys.folder)
        # With no room for this key, a crash leaves a damaged run, which a forced purge removes.
        if names and not (resident.archived or resident.fault or self._events.store.space.exhausted):
            # From here on its records cannot be read, and its mark is among them.
            await self._runs.rewrite(resident, [Put(resident.keys.prefix + HALF_PURGED, b"")])
        await archive.delete(names)

    def _look_at(self, resident: Resident) -> None:
        run = resident.run
        # Its parent and children hear of its end first.
        ready = run.progress.HasField("purge") and not run.outbox and resident.closed_durably
        if ready and not resident.purged and resident not in self._purging:
            self._purging.add(resident)
            self._background.spawn(self._finish(resident))
        if resident.stale_state_blobs and self._archive:
            resident.stale_state_blobs = False
            delete = functools.partial(self._delete_old_state, self._archive, resident, resident.snapshot_version)
            self._background.spawn(persist(delete))

    async def _finish(self, resident: Resident) -> None:
        async def attempt() -> None:
            if resident.is_current_copy:
                await self.remove(resident, recursive=resident.run.progress.purge.recursive)

        try:
            await persist(attempt)
        finally:
            self._purging.discard(resident)

    @staticmethod
    async def _delete_old_state(archive: Archive, resident: Resident, snapshot_version: int) -> None:
        folder = resident.keys.folder
        names = await archive.names(f"{folder}/{STATE.decode()}")
        await archive.delete([name for name in names if name < f"{folder}/{state_name(snapshot_version).decode()}"])

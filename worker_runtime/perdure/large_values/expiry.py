"""Deletes the values that no run or schedule names any more.

A worker puts a run's hold on each value that it writes or finds in a history. But the server also copies references,
where no worker may have seen them yet: to a child, a parent, the next run, a reset, a rerun or a scheduled run. So
before a value with no holder is given up, the histories that a worker may not have read are searched for it.
It is deleted only if two sweeps in a row find no holder, which leaves time for a reference that is on its way.
"""

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any, Protocol

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.api.workflowservice import v1 as api

from perdure.large_values.holds import HOLDS, SWEEP, VALUES, Holder
from perdure.large_values.references import ids_in
from perdure.large_values.store import ValueStore
from perdure.logs import log
from perdure_protocol import calls
from perdure_protocol.calls import activities, schedules
from perdure_protocol.endpoint import Call, Endpoint, Response
from perdure_protocol.errors import InvalidArgument, NotFound, PermissionDenied
from perdure_protocol.history_pages import history_events
from perdure_protocol.large_values import READ_BY_A_WORKER
from perdure_protocol.object_store import ObjectStore
from perdure_protocol.proto.repair_pb2 import ListUnreadRunsRequest
from perdure_protocol.standalone import ACTIVITY

SWEEP_SECONDS = 6 * 3600

_FIRST_CHECK_SECONDS = 60
_CHECK_SECONDS = 1800
_MAYBE_UNREAD = " AND ".join(f"ExecutionStatus != {status}" for status in READ_BY_A_WORKER)


class Connection(Endpoint, Protocol):
    def pages(self, call: Call[Any, Response], request: Any) -> AsyncIterator[Response]: ...


async def sweep_forever(values: ValueStore, engine: Connection) -> None:
    await asyncio.sleep(_FIRST_CHECK_SECONDS)
    while True:
        try:
            await sweep_if_due(values, engine, time.time())
        except Exception as error:
            log.warning("Could not delete the stored values of runs that have expired: %r", error)
        await asyncio.sleep(_CHECK_SECONDS)


async def sweep_if_due(values: ValueStore, engine: Connection, now: float) -> None:
    """The namespace's workers take turns, through a note in its folder. Two that sweep at once do no harm."""
    folder, clock = await values.folder(), asyncio.get_running_loop().time
    note = await folder.get(SWEEP)
    if note is None and not await folder.names(VALUES):
        return
    last: dict[str, Any] = json.loads(note) if note else {"time": 0, "unheld": []}
    if now < last["time"] + SWEEP_SECONDS:
        return
    # Refused if a policy hides runs from this worker, which then leaves the turn to one that sees them all.
    await engine.call(calls.LIST_UNREAD_RUNS, ListUnreadRunsRequest(namespace=values.namespace))
    began = clock()
    await folder.put(SWEEP, json.dumps({"time": now, "unheld": []}).encode())
    unheld = await _Sweep(values, folder, engine).run(set(last["unheld"]))
    await folder.put(SWEEP, json.dumps({"time": now + clock() - began, "unheld": sorted(unheld)}).encode())


class _Sweep:
    def __init__(self, values: ValueStore, folder: ObjectStore, engine: Connection) -> None:
        self._values = values
        self._folder = folder
        self._engine = engine
        self._namespace = values.namespace
        # The values that each holder keeps, by its name. None stands for all that it has a hold on.
        self._kept: dict[str, set[str] | None] = {}

    async def run(self, unheld_before: set[str]) -> set[str]:
        """Returns the values that have no holder and were not deleted."""
        stored = {name.split("/")[1] for name in await self._folder.names(VALUES)}
        holds = await self._holds()
        unheld = {id for id in stored | holds.keys() if not await self._is_held(id, holds[id])}
        if not unheld:
            return unheld
        async for run in self._maybe_unread():
            if named := unheld & await self._ids_in_history(run):
                await self._values.hold(named, Holder("run", run.workflow_id, run.run_id))
                unheld -= named
        # A worker may have read one meanwhile, in a run that ended before the search reached it.
        unheld -= {id for id, names in (await self._holds()).items() if names - holds[id]}
        for id in unheld & unheld_before:
            await self._folder.delete_folder(f"{VALUES}/{id}")
            await self._folder.delete(list(holds[id]))
        return unheld - unheld_before

    async def _holds(self) -> dict[str, set[str]]:
        holds = defaultdict(set)
        for name in await self._folder.names(HOLDS):
            holds[name.split("/")[1]].add(name)
        return holds

    async def _is_held(self, id: str, holds: set[str]) -> bool:
        is_held = False
        # Runs come first. Asking about one is cheap, and spares reading the history of a workflow id.
        for hold in sorted(holds):
            name = hold.rpartition("/")[2]
            is_runs = name.startswith("run-")
            if is_held and not is_runs:
                break
            if name not in self._kept:
                self._kept[name] = await self._kept_by_holder_of(hold)
            if (kept := self._kept[name]) is None or id in kept:
                is_held = True
            elif is_runs:
                # A schedule's value would otherwise gather a hold for each run that there has ever been.
                await self._folder.delete([hold])
        return is_held

    async def _kept_by_holder_of(self, hold: str) -> set[str] | None:
        if (content := await self._folder.get(hold)) is None:
            # Another sweep is deleting it.
            return None
        try:
            return await self._kept_by(Holder.from_bytes(content))
        except PermissionDenied:
            return None

    async def _kept_by(self, holder: Holder) -> set[str] | None:
        execution = WorkflowExecution(workflow_id=holder.id, run_id=holder.run_id)
        if holder.kind == "workflow":
            return await self._ids_in_history(execution)
        if holder.kind == "schedule":
            request = api.DescribeScheduleRequest(namespace=self._namespace, schedule_id=holder.id)
            with _unless_gone():
                return ids_in(await self._engine.call(schedules.DESCRIBE_SCHEDULE, request))
        else:
            with _unless_gone():
                run = api.DescribeWorkflowExecutionRequest(namespace=self._namespace, execution=execution)
                await self._engine.call(calls.DESCRIBE, run)
                return None
        return set()

    async def _maybe_unread(self) -> AsyncIterator[WorkflowExecution]:
        """The archive comes last, since runs move there from the lists."""
        pages, namespace = self._engine.pages, self._namespace
        async for workflows in pages(calls.LIST, calls.LIST.request(namespace=namespace, query=_MAYBE_UNREAD)):
            for info in workflows.executions:
                yield info.execution
        async for standalone in pages(
            activities.LIST, activities.LIST.request(namespace=namespace, query=_MAYBE_UNREAD)
        ):
            for each in standalone.executions:
                yield WorkflowExecution(workflow_id=ACTIVITY.workflow_id(each.activity_id), run_id=each.run_id)
        async for archived in pages(calls.LIST_UNREAD_RUNS, ListUnreadRunsRequest(namespace=namespace)):
            for execution in archived.executions:
                yield execution

    async def _ids_in_history(self, execution: WorkflowExecution) -> set[str]:
        ids: set[str] = set()
        with _unless_gone():
            async for event in history_events(self._engine, self._namespace, execution):
                ids |= ids_in(event)
        return ids


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except InvalidArgument:
        # A call with an id that is not valid stores its value before it is refused.
        pass
    except NotFound as error:
        # A missing namespace says nothing of the holder.
        if error.detail(NamespaceNotFoundFailure) is not None:
            raise

"""Acting on all the runs that match a filter."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import BatchOperationState
from temporalio.api.workflowservice import v1 as api

from perdure.activity_context import refuse_signal_from_activity
from perdure.client.connection import NamespaceConnection
from perdure.messages import Signal
from perdure_protocol import calls
from perdure_protocol.calls.admin import PURGE
from perdure_protocol.calls.batches import DESCRIBE_BATCH, START_BATCH, STOP_BATCH
from perdure_protocol.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied
from perdure_protocol.proto.repair_pb2 import PurgeRequest

OPEN = "CloseTime IS NULL"
CLOSED = "CloseTime IS NOT NULL"

_PURGE_CONCURRENCY = 128
_LOOK_SECONDS = 0.1


@dataclass
class Tally:
    # The runs that the filter found. A dry run gives only this.
    matched: int
    # For a recursive purge, children count too.
    done: int = 0
    refused: int = 0
    # Why, as far as that is known.
    reasons: list[str] = field(default_factory=list)


class Selection:
    """`on_progress` is called now and then while the work goes on."""

    def __init__(
        self, connection: NamespaceConnection, filter: str, on_progress: Callable[[Tally], object] = lambda tally: None
    ) -> None:
        if not filter.strip():
            raise InvalidArgument("Give a filter. For every run, give WorkflowId != ''.")
        self._connection = connection
        self._filter = filter
        self._on_progress = on_progress

    async def cancel(self, reason: str = "", *, dry_run: bool = False) -> Tally:
        request = api.StartBatchOperationRequest(reason=reason or "Canceled by filter")
        request.cancellation_operation.identity = self._connection.identity
        return await self._batch(request, dry_run)

    async def terminate(self, reason: str = "", *, dry_run: bool = False) -> Tally:
        request = api.StartBatchOperationRequest(reason=reason or "Terminated by filter")
        request.termination_operation.identity = self._connection.identity
        return await self._batch(request, dry_run)

    async def signal(self, signal: Signal[Any] | str, value: Any = None, *, dry_run: bool = False) -> Tally:
        refuse_signal_from_activity()
        signal = Signal.coerce(signal, value)
        request = api.StartBatchOperationRequest(reason="Signaled by filter")
        request.signal_operation.identity, request.signal_operation.signal = self._connection.identity, signal.name
        signal.encode(value, request.signal_operation.input)
        return await self._batch(request, dry_run)

    async def purge(self, *, recursive: bool = False, force: bool = False, dry_run: bool = False) -> Tally:
        """Of the finished runs or, with `force`, of all. If it is interrupted, call it again."""
        connection, query = self._connection, self._filter if force else await self.narrowed(CLOSED)
        tally = Tally(await count_runs(self._connection, query))

        async def purge(run: WorkflowExecution) -> None:
            request = PurgeRequest(namespace=connection.namespace, recursive=recursive, force=force)
            request.workflow_id, request.run_id = run.workflow_id, run.run_id
            try:
                count = (await connection.call(PURGE, request)).runs
                tally.done += count
            except (FailedPrecondition, PermissionDenied) as error:
                tally.refused += 1
                tally.reasons.append(f"{run.workflow_id}: {error}")

        listing = calls.LIST.request(namespace=connection.namespace, query=query, page_size=_PURGE_CONCURRENCY)
        while not dry_run:
            page = await connection.call(calls.LIST, listing)
            runs = [info.execution for info in page.executions]
            if recursive:
                # Side by side, a child that matches too could be counted twice.
                children = [info.execution for info in page.executions if info.HasField("parent_execution")]
                await asyncio.gather(*(purge(run) for run in runs if run not in children))
                for run in children:
                    await purge(run)
            else:
                await asyncio.gather(*map(purge, runs))
            self._on_progress(tally)
            if not page.next_page_token:
                break
            listing.next_page_token = page.next_page_token
        return tally

    async def narrowed(self, condition: str) -> str:
        """The filter, for only the runs that also meet the condition."""
        # Checked alone first: inside the parentheses, "a) OR (b" would pass, and escape the condition.
        await count_runs(self._connection, self._filter)
        return f"({self._filter}) AND {condition}"

    async def _run_batch(self, request: api.StartBatchOperationRequest) -> Tally:
        """The engine does the work, and carries on if this process dies. Cancelling the wait stops it."""
        call = self._connection.call
        job: dict[str, Any] = {"namespace": self._connection.namespace, "job_id": self._connection.new_id()}
        request.MergeFrom(api.StartBatchOperationRequest(**job, visibility_query=self._filter))
        await call(START_BATCH, request)
        try:
            while True:
                now = await call(DESCRIBE_BATCH, api.DescribeBatchOperationRequest(**job))
                tally = Tally(now.total_operation_count, now.complete_operation_count, now.failure_operation_count)
                if now.state == BatchOperationState.BATCH_OPERATION_STATE_FAILED:
                    tally.reasons.append(now.reason)
                if now.state != BatchOperationState.BATCH_OPERATION_STATE_RUNNING:
                    return tally
                self._on_progress(tally)
                await asyncio.sleep(_LOOK_SECONDS)
        except asyncio.CancelledError:
            with contextlib.suppress(NotFound):
                await call(STOP_BATCH, api.StopBatchOperationRequest(**job, reason="Interrupted"))
            raise

    async def _batch(self, request: api.StartBatchOperationRequest, dry_run: bool) -> Tally:
        if dry_run:
            return Tally(await count_runs(self._connection, await self.narrowed(OPEN)))
        return await self._run_batch(request)


async def count_runs(connection: NamespaceConnection, filter: str) -> int:
    request = api.CountWorkflowExecutionsRequest(namespace=connection.namespace, query=filter)
    return (await connection.call(calls.COUNT, request)).count

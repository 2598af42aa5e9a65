"""The calls on batches, and the loop that finds batches which nobody is working on."""

import asyncio

from temporalio.api.enums.v1 import ExecutionType
from temporalio.api.errordetails.v1 import WorkflowExecutionAlreadyStartedFailure
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.keys import ROOT
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store
from perdure_operator.frontend.batches.jobs import FAILED, RUNNING, JobRunner, close
from perdure_operator.frontend.batches.operations import operation_of
from perdure_operator.frontend.batches.targets import list_first_targets, query_of
from perdure_operator.frontend.paging import bad_token, page_size
from perdure_protocol import calls
from perdure_protocol.calls.batches import DESCRIBE_BATCH, LIST_BATCHES, START_BATCH, STOP_BATCH
from perdure_protocol.endpoint import Endpoint, Handlers
from perdure_protocol.errors import AlreadyExists, InvalidArgument, NotFound, Unimplemented
from perdure_protocol.limits import NAME_BYTES
from perdure_protocol.proto.batch_pb2 import BatchJob
from perdure_protocol.util.background import Background, run_forever
from perdure_protocol.util.clock import SECOND, Clock
from perdure_protocol.validation import check_name

REQUEST_BYTES = 256 << 10
MIN_RATE = 0.001
BATCH_RETENTION = 7 * 86_400 * SECOND


class BatchService:
    def __init__(self, store: Store, frontend: Endpoint, clock: Clock) -> None:
        self._jobs = DocumentStore(store, ROOT + b"batches/", BatchJob)
        self._frontend = frontend
        self._clock = clock
        self._runner = JobRunner(self._jobs, frontend, clock)
        self._background = Background()
        self._working: set[tuple[str, str]] = set()
        self._changed = asyncio.Event()
        self._jobs.subscribe(self._changed.set)

    def register(self, handlers: Handlers) -> None:
        handlers.add(START_BATCH, self._start)
        handlers.add(STOP_BATCH, self._stop)
        handlers.add(DESCRIBE_BATCH, self._describe)
        handlers.add(LIST_BATCHES, self._list)

    async def run(self) -> None:
        self._background.spawn(self._jobs.run())
        try:
            await run_forever(self._tend, 0)
        finally:
            await self._background.close()

    async def _start(self, request: api.StartBatchOperationRequest) -> api.StartBatchOperationResponse:
        job = _new_job(request, self._clock.now())
        await self._check_namespace(request.namespace)
        if request.visibility_query:
            # Alone first: inside the parentheses that query_of adds, "a) OR (b" would pass.
            for query in (request.visibility_query, query_of(request)):
                count = api.CountWorkflowExecutionsRequest(namespace=request.namespace, query=query)
                job.status.total_operation_count = (await self._frontend.call(calls.COUNT, count)).count
            await list_first_targets(self._frontend, job)

        def add(held: BatchJob | None) -> BatchJob:
            # The request has no id of its own, so the same one again is taken for a retry.
            if held and held.request != request:
                message = f"The batch {request.job_id} already exists."
                raise AlreadyExists(message, WorkflowExecutionAlreadyStartedFailure())
            return held or job

        await self._jobs.update(request.namespace, request.job_id, change=add)
        return api.StartBatchOperationResponse()

    async def _stop(self, request: api.StopBatchOperationRequest) -> api.StopBatchOperationResponse:
        check_name("job_id", request.job_id)
        await self._check_namespace(request.namespace)

        def stop(held: BatchJob | None) -> BatchJob:
            if held is None or held.status.state != RUNNING:
                raise NotFound(f"The batch {request.job_id} is not running.")
            held.status.reason += f" (Stopped: {request.reason[:NAME_BYTES]})"
            close(held, FAILED, self._clock.now())
            return held

        await self._jobs.update(request.namespace, request.job_id, change=stop)
        return api.StopBatchOperationResponse()

    async def _describe(self, request: api.DescribeBatchOperationRequest) -> api.DescribeBatchOperationResponse:
        check_name("job_id", request.job_id)
        await self._check_namespace(request.namespace)
        job = await self._jobs.get(request.namespace, request.job_id)
        if job is None:
            raise NotFound(f"The batch {request.job_id} is not found.")
        return job.status

    async def _list(self, request: api.ListBatchOperationsRequest) -> api.ListBatchOperationsResponse:
        await self._check_namespace(request.namespace)
        found = {_position(job.status): job.status for job in await self._jobs.list(request.namespace)}
        token, size = request.next_page_token, page_size(request.page_size)
        if 0 < len(token) <= 8:
            raise bad_token()
        rest = sorted((position for position in found if not token or position < token), reverse=True)
        response = api.ListBatchOperationsResponse(next_page_token=rest[size - 1] if len(rest) > size else b"")
        for status in map(found.__getitem__, rest[:size]):
            response.operation_info.add(
                job_id=status.job_id,
                state=status.state,
                operation_type=status.operation_type,
                start_time=status.start_time,
                close_time=status.close_time if status.HasField("close_time") else None,
            )
        return response

    async def _check_namespace(self, namespace: str) -> None:
        await self._frontend.call(calls.DESCRIBE_NAMESPACE, api.DescribeNamespaceRequest(namespace=namespace))

    async def _tend(self) -> None:
        """Takes up running jobs whose claim has run out, and deletes old ones."""
        later = []
        for job in self._jobs.cached_all():
            name = (job.request.namespace, job.request.job_id)
            if name in self._working:
                continue
            running = job.status.state == RUNNING
            due = job.claimed_until if running else job.status.close_time.ToNanoseconds() + BATCH_RETENTION
            if due > self._clock.now():
                later.append(due)
            elif running:
                self._working.add(name)
                self._background.spawn(self._work(name, job))
            else:
                await self._forget(name, job)
        await self._clock.wait(self._changed, min(later, default=None))

    async def _work(self, name: tuple[str, str], job: BatchJob) -> None:
        try:
            await self._runner.run(job)
        except Exception:
            # So that a store which is down is not asked again at once.
            await asyncio.sleep(1)
            raise
        finally:
            self._working.remove(name)
            self._changed.set()

    async def _forget(self, name: tuple[str, str], job: BatchJob) -> None:
        await self._jobs.update(*name, change=lambda held: None if held == job else held)


def _new_job(request: api.StartBatchOperationRequest, now: int) -> BatchJob:
    check_name("job_id", request.job_id)
    operation = operation_of(request)
    if request.ByteSize() > REQUEST_BYTES:
        raise InvalidArgument(f"The batch's request has {request.ByteSize()} bytes; the limit is {REQUEST_BYTES}.")
    check_name("reason", request.reason)
    if sum(map(bool, (request.visibility_query, request.executions, request.target_executions))) != 1:
        raise InvalidArgument("A batch needs either a query or a list of executions.")
    if request.max_operations_per_second and not request.max_operations_per_second >= MIN_RATE:
        raise InvalidArgument(f"A batch's rate must be at least {MIN_RATE} operations a second.")
    if any(each.type > ExecutionType.EXECUTION_TYPE_WORKFLOW for each in request.target_executions):
        raise Unimplemented("Perdure's batches act only on workflows.")
    job = BatchJob(request=request)
    for each in request.target_executions:
        job.targets.add(workflow_id=each.business_id, run_id=each.run_id)
    for execution in request.executions:
        job.targets.add(workflow_id=execution.workflow_id, run_id=execution.run_id)
    job.status.CopyFrom(
        api.DescribeBatchOperationResponse(
            job_id=request.job_id,
            operation_type=operation.kind,
            state=RUNNING,
            identity=getattr(request, str(request.WhichOneof("operation"))).identity,
            reason=request.reason,
            query=request.visibility_query,
            total_operation_count=len(job.targets),
        )
    )
    for run in job.targets:
        job.status.executions.add(
            type=ExecutionType.EXECUTION_TYPE_WORKFLOW, business_id=run.workflow_id, run_id=run.run_id
        )
    job.status.start_time.FromNanoseconds(now)
    return job


def _position(status: api.DescribeBatchOperationResponse) -> bytes:
    return status.start_time.ToNanoseconds().to_bytes(8) + status.job_id.encode()

"""Works through a batch a page at a time, so that any Frontend can take it up where another stopped."""

import asyncio
import logging

from temporalio.api.enums.v1 import BatchOperationState
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.documents import DocumentStore
from perdure_operator.frontend.batches.operations import operation_of
from perdure_operator.frontend.batches.targets import RUN_CONCURRENCY, list_targets, needs_targets
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.errors import CallError, InvalidArgument, NotFound
from perdure_protocol.proto.batch_pb2 import BatchJob, BatchTarget
from perdure_protocol.util.background import retry_forever
from perdure_protocol.util.clock import SECOND, Clock

log = logging.getLogger(__name__)

RUNNING = BatchOperationState.BATCH_OPERATION_STATE_RUNNING
COMPLETED = BatchOperationState.BATCH_OPERATION_STATE_COMPLETED
FAILED = BatchOperationState.BATCH_OPERATION_STATE_FAILED

CLAIM = 10 * SECOND


def close(job: BatchJob, state: BatchOperationState.ValueType, now: int) -> None:
    job.status.state = state
    job.status.close_time.FromNanoseconds(now)
    # Only the status is kept, and not a signal's input.
    job.request.CopyFrom(api.StartBatchOperationRequest(namespace=job.request.namespace, job_id=job.request.job_id))
    del job.targets[:]


class JobRunner:
    def __init__(self, jobs: DocumentStore[BatchJob], frontend: Endpoint, clock: Clock) -> None:
        self._jobs = jobs
        self._frontend = frontend
        self._clock = clock

    async def run(self, seen: BatchJob) -> None:
        """Claims the job as it was seen. Returns when it has closed, or another Frontend has claimed it."""
        job = BatchJob.FromString(seen.SerializeToString())
        rate = job.request.max_operations_per_second
        at_once = int(min(max(rate, 1), RUN_CONCURRENCY)) if rate else RUN_CONCURRENCY
        step = int(at_once / rate * SECOND) if rate else 0
        while await self._save(job, claim=step + CLAIM) and job.status.state == RUNNING:
            next_step = self._clock.now() + step
            await self._act(job, at_once)
            while job.status.state == RUNNING and self._clock.now() < next_step:
                await self._clock.wait(asyncio.Event(), next_step)

    async def _act(self, job: BatchJob, at_once: int) -> None:
        status = job.status
        outcomes = await asyncio.gather(*(self._apply(job, run) for run in job.targets[:at_once]))
        del job.targets[:at_once]
        status.complete_operation_count += outcomes.count(True)
        status.failure_operation_count += outcomes.count(False)
        if needs_targets(job):
            try:
                await retry_forever(lambda: list_targets(self._frontend, job))
            except InvalidArgument as error:
                # An attribute in its filter has been removed, or the filter has become too slow.
                status.reason += f" (The batch failed: {error.message})"
                close(job, FAILED, self._clock.now())
                return
        if not job.targets:
            status.total_operation_count = status.complete_operation_count + status.failure_operation_count
            close(job, COMPLETED, self._clock.now())

    async def _apply(self, job: BatchJob, run: BatchTarget) -> bool:
        try:
            await retry_forever(lambda: operation_of(job.request).apply(self._frontend, job, run))
        except NotFound:
            # The run has closed or gone, perhaps by an earlier attempt at this.
            pass
        except CallError as error:
            log.warning("Batch %r failed on workflow %r: %s", job.request.job_id, run.workflow_id, error)
            return False
        return True

    async def _save(self, job: BatchJob, claim: int) -> bool:
        """False if the stored job has moved on since this copy of it was last saved."""
        expected, saved = job.turn, False
        job.turn += 1
        job.claimed_until = self._clock.now() + claim

        def replace(held: BatchJob | None) -> BatchJob | None:
            nonlocal saved
            saved = held is not None and held.turn == expected and held.status.state == RUNNING
            return job if saved else held

        await self._jobs.update(job.request.namespace, job.request.job_id, change=replace)
        return saved

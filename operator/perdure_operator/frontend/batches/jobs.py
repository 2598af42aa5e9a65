"""Runs a batch job a page at a time, and saves its progress so that any Frontend can resume it."""

import asyncio
import logging

from temporalio.api.enums.v1 import BatchOperationState
from temporalio.api.workflowservice import v1 as api

from perdure_operator.frontend.batches.job_store import JobStore
from perdure_operator.frontend.batches.operations import operation_of
from perdure_operator.frontend.batches.targets import RUN_CONCURRENCY, list_targets, needs_targets
from perdure_protocol.endpoint import Caller, Endpoint, caller
from perdure_protocol.errors import CallError, InvalidArgument, NotFound
from perdure_protocol.proto.batch_pb2 import BatchJob, BatchTarget
from perdure_protocol.util.background import retry_forever
from perdure_protocol.util.clock import Clock
from perdure_protocol.util.units import SECOND

log = logging.getLogger(__name__)

RUNNING = BatchOperationState.BATCH_OPERATION_STATE_RUNNING
COMPLETED = BatchOperationState.BATCH_OPERATION_STATE_COMPLETED
FAILED = BatchOperationState.BATCH_OPERATION_STATE_FAILED

CLAIM = 10 * SECOND
_MAX_REFUSALS_KEPT = 100
# A full store refuses some purges for as long as it is full, and they must not block the rest.
_FULL_STORE_RETRY_SECONDS = 30


def key_of(job: BatchJob) -> tuple[str, str]:
    return job.request.namespace, job.request.job_id


def close(job: BatchJob, state: BatchOperationState.ValueType, now: int) -> None:
    job.status.state = state
    job.status.close_time.FromNanoseconds(now)
    # Only the status is kept, and not a signal's input.
    job.request.CopyFrom(api.StartBatchOperationRequest(namespace=job.request.namespace, job_id=job.request.job_id))
    del job.targets[:]


class JobRunner:
    def __init__(self, jobs: JobStore, frontend: Endpoint, clock: Clock) -> None:
        self._jobs = jobs
        self._frontend = frontend
        self._clock = clock

    async def run(self, seen: BatchJob) -> None:
        """Claims the job as it was seen. Returns when it has closed, or another Frontend has claimed it."""
        job = BatchJob.FromString(seen.SerializeToString())
        if job.caller:
            caller.set(Caller(name=job.caller))
        step_size, step_interval = RUN_CONCURRENCY, 0
        if rate := job.request.max_operations_per_second:
            step_size = int(min(max(rate, 1), RUN_CONCURRENCY))
            step_interval = int(step_size / rate * SECOND)
        while await self._save(job, claim=step_interval + CLAIM) and job.status.state == RUNNING:
            next_step = self._clock.now() + step_interval
            step = asyncio.create_task(self._step(job, step_size))
            try:
                # Renew the claim during a slow step: a Frontend that took over would not count the runs already purged.
                while not (await asyncio.wait([step], timeout=CLAIM / SECOND / 2))[0]:
                    if not await self._save(job, claim=step_interval + CLAIM):
                        return
                step.result()
            finally:
                step.cancel()
            while job.status.state == RUNNING and self._clock.now() < next_step:
                await self._clock.wait(asyncio.Event(), next_step)

    async def _step(self, job: BatchJob, size: int) -> None:
        status, targets = job.status, job.targets[:size]
        outcomes = await asyncio.gather(*(self._apply(job, run) for run in targets if not run.deferred))
        outcomes += [await self._apply(job, run) for run in targets if run.deferred]
        refusals = [outcome for outcome in outcomes if outcome]
        del job.targets[:size]
        status.complete_operation_count += len(outcomes) - len(refusals)
        status.failure_operation_count += len(refusals)
        if job.HasField("purge"):
            job.refusals.extend(refusals[: _MAX_REFUSALS_KEPT - len(job.refusals)])
        if needs_targets(job):
            try:
                await retry_forever(lambda: list_targets(self._frontend, job))
            except InvalidArgument as error:
                # An attribute in its filter has been removed, or the filter has become too slow.
                status.reason += f" (The batch failed: {error.message})"
                close(job, FAILED, self._clock.now())
                return
        if not job.targets:
            # A purge reports what its filter matched, which includes children that went with their parents.
            if not job.HasField("purge"):
                status.total_operation_count = status.complete_operation_count + status.failure_operation_count
            close(job, COMPLETED, self._clock.now())

    async def _apply(self, job: BatchJob, run: BatchTarget) -> str | None:
        """Returns the reason if the operation is refused."""
        try:
            async with asyncio.timeout(_FULL_STORE_RETRY_SECONDS if key_of(job) in self._jobs.in_memory else None):
                await retry_forever(lambda: operation_of(job).apply(self._frontend, job, run))
        except TimeoutError:
            return f"{run.workflow_id}: The store is too full to purge this run."
        except NotFound:
            # The run has closed or gone, perhaps by an earlier attempt at this.
            pass
        except CallError as error:
            log.warning("Batch %r failed on workflow %r: %s", job.request.job_id, run.workflow_id, error)
            return f"{run.workflow_id}: {error}"
        return None

    async def _save(self, job: BatchJob, claim: int) -> bool:
        """False if the stored job has been claimed or stopped since this copy was last saved."""
        expected, saved = job.version, False
        job.version += 1
        job.claimed_until = self._clock.now() + claim

        def replace(stored: BatchJob | None) -> BatchJob | None:
            nonlocal saved
            saved = stored is not None and stored.version == expected and stored.status.state == RUNNING
            return job if saved else stored

        await self._jobs.update(*key_of(job), change=replace)
        return saved

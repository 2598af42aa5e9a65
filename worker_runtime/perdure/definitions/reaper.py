"""Stops the Jobs of runs that were terminated or timed out, since no code of such a run is left to do it."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio.api.history.v1 import HistoryEvent

from perdure.activity_context import activity_info
from perdure.client.client import Client
from perdure.client.status import RunSummary
from perdure.definitions import jobs, kube
from perdure.definitions.activities import create_job, release_job, wait_for_job
from perdure.logs import log
from perdure.payloads import ANY
from perdure_model.definition import step_summary
from perdure_model.presentation.listing import filter_literal
from perdure_protocol.errors import NotFound

_SWEEP_SECONDS = 30
# How far back a worker looks when it starts.
_FIRST_WINDOW = timedelta(days=7)
# Lists lag, and clocks differ.
_OVERLAP = timedelta(minutes=5)
_CHECK_SECONDS = 30


class JobReaper:
    """The worker that waits for a Job stops it at once. A sweep finds the Jobs that no worker was waiting for."""

    def __init__(self, client: Client, task_queue: str) -> None:
        self._client = client
        self._task_queue = task_queue
        self._since = datetime.now(UTC) - _FIRST_WINDOW
        self._swept: set[str] = set()

    async def wait_for_job(self, name: str, uid: str) -> Any:
        """The implementation of the `wait_for_job` activity, which also stops the Job if its run has closed."""
        attempt = activity_info()
        try:
            return await wait_for_job(name, uid)
        except asyncio.CancelledError:
            # An attempt is also lost when another worker has taken it over, so the run's state has to be read.
            if attempt.stop_reason == "lost":
                try:
                    async with asyncio.timeout(_CHECK_SECONDS):
                        if await self._has_closed(attempt.workflow_id, attempt.run_id):
                            await self._delete([name], attempt.workflow_id)
                except Exception as error:
                    log.warning("Could not tell whether to stop the Job %s, or could not stop it: %r", name, error)
            raise

    async def run(self) -> None:
        last_error = ""
        while kube.is_configured():
            try:
                await self._sweep()
                last_error = ""
            except Exception as error:
                if repr(error) != last_error:
                    last_error = repr(error)
                    log.warning("Cannot stop the Jobs of runs that have ended, and will keep trying: %s", last_error)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _sweep(self) -> None:
        """Queries the engine, not Kubernetes, so a worker whose runs have no Jobs needs no Kubernetes client."""
        began, swept = datetime.now(UTC), set()
        async for run in self._client.list(
            f"TaskQueue = {filter_literal(self._task_queue)} AND ExecutionStatus IN ('Terminated', 'TimedOut') "
            f"AND CloseTime > {filter_literal(self._since.isoformat())}"
        ):
            if not _was_waiting_for_a_job(run):
                continue
            if run.run_id not in self._swept:
                history = await self._client.handle(run.id, run_id=run.run_id).history()
                await self._delete(_unreleased_jobs(history.events), run.id)
            swept.add(run.run_id)
        self._since, self._swept = began - _OVERLAP, swept

    async def _has_closed(self, workflow_id: str, run_id: str) -> bool:
        try:
            return (await self._client.handle(workflow_id, run_id=run_id).describe()).close_time is not None
        except NotFound:
            return True

    async def _delete(self, names: Sequence[str], workflow_id: str) -> None:
        async with kube.connect(self._client.namespace) as api:
            for name in names:
                await jobs.delete_if_running(api, name, workflow_id)


def _was_waiting_for_a_job(run: RunSummary) -> bool:
    summary = step_summary(run.raw.memo)
    return summary is not None and any(step.waiting_for == "Job" for step in summary.steps)


def _unreleased_jobs(events: Sequence[HistoryEvent]) -> list[str]:
    names: dict[str, None] = {}
    for event in events:
        scheduled = event.activity_task_scheduled_event_attributes
        if scheduled.activity_type.name == create_job.name:
            names[ANY.decode_first(scheduled.input)] = None
        elif scheduled.activity_type.name == release_job.name:
            names.pop(ANY.decode_first(scheduled.input), None)
    return list(names)

"""The activities that http and job steps run in."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator
from typing import Any

from perdure.activities import activity
from perdure.activity_context import activity_info, heartbeat
from perdure.definitions import jobs, kube
from perdure.options import RetryPolicy
from perdure_model.definition.summary import JOB_WAIT_ACTIVITY

# The id of the run that named the Job. A reset or a rerun copies the activity with its header, into another run.
AUTHOR_HEADER = "perdure-job-author"

_UNTIL_IT_WORKS = RetryPolicy(max_interval=30)


@activity(name="perdure.http")
async def send_request(request: dict[str, Any]) -> Any:
    # Most workers never need aiohttp, which is slow to import.
    http = await asyncio.to_thread(importlib.import_module, "perdure.definitions.http")
    attempt = activity_info()
    return await http.send(request, attempt.namespace, attempt.idempotency_key)


@activity(name="perdure.job.create", retry=_UNTIL_IT_WORKS, cancellation="wait")
async def create_job(name: str, template: dict[str, Any], seconds: int | None) -> str:
    attempt = activity_info()
    if attempt.header.get(AUTHOR_HEADER, attempt.run_id) != attempt.run_id:
        raise jobs.inherited(name)
    annotations = {jobs.WORKFLOW_ANNOTATION: attempt.workflow_id, jobs.RUN_ANNOTATION: attempt.run_id}
    async with kube.connect(attempt.namespace) as api:
        return await jobs.create(api, name, template, seconds, annotations)


@activity(name=JOB_WAIT_ACTIVITY, retry=_UNTIL_IT_WORKS, timeout=365 * 86400, heartbeat_timeout=120)
async def wait_for_job(name: str, uid: str) -> Any:
    attempt = activity_info()
    async with _never_giving_up() as api:
        await jobs.refuse_inherited(api, name, attempt.header.get(AUTHOR_HEADER), attempt.workflow_id, attempt.run_id)
        return await jobs.wait(api, name, uid, heartbeat)


@activity(name="perdure.job.stop", retry=_UNTIL_IT_WORKS, cancellation="abandon")
async def stop_job(name: str) -> str:
    async with _never_giving_up() as api:
        return await jobs.stop(api, name, activity_info().workflow_id)


@activity(name="perdure.job.release", retry=RetryPolicy(max_attempts=3))
async def release_job(name: str, keep_seconds: int) -> None:
    async with kube.connect(activity_info().namespace) as api:
        await jobs.release(api, name, keep_seconds)


@contextlib.asynccontextmanager
async def _never_giving_up() -> AsyncIterator[kube.NamespacedKubeClient]:
    """While a pod may be running, a worker's missing rights are something to wait out: they say nothing of the Job."""
    try:
        async with kube.connect(activity_info().namespace) as api:
            yield api
    except (kube.Refusal, kube.NoCluster) as error:
        error.non_retryable = False
        raise

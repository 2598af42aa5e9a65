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
ORIGIN_HEADER = "perdure-job-author"

_RETRY_FOREVER = RetryPolicy(max_interval=30)


@activity(name="perdure.http")
async def send_request(request: dict[str, Any]) -> Any:
    # Most workers never need aiohttp, which is slow to import.
    http = await asyncio.to_thread(importlib.import_module, "perdure.definitions.http")
    attempt = activity_info()
    secrets = await http.read_secrets(request, attempt.namespace)
    return await http.exchange(request, secrets, attempt.idempotency_key)


@activity(name="perdure.job.create", retry=_RETRY_FOREVER, cancellation="wait")
async def create_job(name: str, template: dict[str, Any], seconds: int | None) -> str:
    attempt = activity_info()
    if attempt.header.get(ORIGIN_HEADER, attempt.run_id) != attempt.run_id:
        raise jobs.inherited(name)
    annotations = {jobs.WORKFLOW_ANNOTATION: attempt.workflow_id, jobs.RUN_ANNOTATION: attempt.run_id}
    async with kube.connect(attempt.namespace) as api:
        return await jobs.create(api, name, template, seconds, annotations)


@activity(name=JOB_WAIT_ACTIVITY, retry=_RETRY_FOREVER, timeout=365 * 86400, heartbeat_timeout=120)
async def wait_for_job(name: str, uid: str) -> Any:
    attempt = activity_info()
    async with _connect_retrying_refusals() as api:
        await jobs.refuse_inherited(api, name, attempt.header.get(ORIGIN_HEADER), attempt.workflow_id, attempt.run_id)
        return await jobs.wait(api, name, uid, heartbeat)


@activity(name="perdure.job.stop", retry=_RETRY_FOREVER, cancellation="abandon")
async def stop_job(name: str) -> str:
    async with _connect_retrying_refusals() as api:
        return await jobs.stop(api, name, activity_info().workflow_id)


@activity(name="perdure.job.release", retry=RetryPolicy(max_attempts=3))
async def release_job(name: str, keep_seconds: int) -> None:
    async with kube.connect(activity_info().namespace) as api:
        await jobs.release(api, name, keep_seconds)


@contextlib.asynccontextmanager
async def _connect_retrying_refusals() -> AsyncIterator[kube.NamespacedKubeClient]:
    """Makes every refusal retryable. A pod may be running, and the worker's missing permissions say nothing of it."""
    try:
        async with kube.connect(activity_info().namespace) as api:
            yield api
    except (kube.KubernetesError, kube.NoCluster) as error:
        error.non_retryable = False
        raise

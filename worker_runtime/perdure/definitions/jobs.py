"""The activities behind a job step.

A Job is created suspended, and resumed only once its uid is in the run's history. So a Job that is missing at creation
has never run, and one that is missing afterwards may have.
"""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from perdure.definitions import pods
from perdure.definitions.kube import KubernetesError, NamespacedKubeClient
from perdure.definitions.masking import SecretMasker
from perdure.definitions.pods import Object
from perdure.failures import ApplicationError
from perdure_model.definition.summary import JobHeartbeat

VANISHED = "JobVanished"
FAILED = "JobFailed"
INHERITED = "JobOfAnotherRun"

WORKFLOW_ANNOTATION = "perdure.io/workflow-id"
RUN_ANNOTATION = "perdure.io/run-id"

# The TTL of a finished Job whose outcome no run has recorded. A run that has no worker for longer stalls.
_UNRECORDED_TTL_SECONDS = 7 * 86400
_TAIL_LINES = 20
_TAIL_CHARACTERS = 2000
_LOG_BYTES = 256 << 10


async def create(
    api: NamespacedKubeClient, name: str, template: Object, seconds: int | None, annotations: dict[str, str]
) -> str:
    """Creates the Job, suspended, and returns its uid."""
    # A pod may mount any Secret of its namespace. Reading each first keeps a step within the worker's permissions.
    await _mask_secrets(api, template, SecretMasker())
    # A worker that may not see pods should fail now, and not once the Job is running.
    await _pods(api, name)
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "perdure"}, "annotations": annotations},
        "spec": {
            "suspend": True,
            "backoffLimit": 0,
            "activeDeadlineSeconds": seconds,
            "ttlSecondsAfterFinished": _UNRECORDED_TTL_SECONDS,
            "template": {**template, "spec": {"restartPolicy": "Never", **template["spec"]}},
        },
    }
    try:
        created = await api.send("POST", "jobs", body=job, fieldValidation="Strict")
    except KubernetesError as error:
        # A conflict on a ResourceQuota has this status too, and leaves no Job.
        if error.status != 409 or not (earlier := await api.get("jobs", name)):
            raise
        if _annotation(earlier, RUN_ANNOTATION) != annotations[RUN_ANNOTATION]:
            raise inherited(name) from None
        return str(earlier["metadata"]["uid"])
    return str(json.loads(created)["metadata"]["uid"])


async def refuse_inherited(
    api: NamespacedKubeClient, name: str, origin_run_id: str | None, workflow_id: str, run_id: str
) -> None:
    """Raises if the Job is that of a run which this one was copied from, unless its result is one to keep."""
    job = await api.get("jobs", name)
    # A history that revision 1's worker wrote does not name the origin run.
    if job and not origin_run_id:
        origin_run_id = _annotation(job, RUN_ANNOTATION)
    if not origin_run_id or origin_run_id == run_id:
        return
    if job and _annotation(job, WORKFLOW_ANNOTATION) != workflow_id:
        # A rerun keeps the results of earlier steps that went on to succeed.
        if (end := _terminal_condition(job)) and end["type"] == "Complete":
            return
    elif job and not _terminal_condition(job):
        # After a reset, the new Job must not run beside the old one.
        await stop(api, name, workflow_id)
    raise inherited(name)


def inherited(name: str) -> ApplicationError:
    message = f"The Job {name} belongs to the run that this one was copied from. The step starts a new one."
    return ApplicationError(message, type=INHERITED, non_retryable=True)


async def wait(api: NamespacedKubeClient, name: str, uid: str, heartbeat: Callable[[Object], None]) -> Any:
    """Resumes the Job and waits for its output. All state is in the cluster, so any worker can take over."""
    job = await _find(api, name, uid)
    mask = SecretMasker()
    await _mask_secrets(api, job["spec"]["template"], mask)
    if job["spec"].get("suspend"):
        await api.send("PATCH", "jobs", name, body={"metadata": {"uid": uid}, "spec": {"suspend": False}})
    intervals = _poll_intervals()
    while not (end := _terminal_condition(job)):
        found = await _pods(api, name)
        since = (found[0] if found else job)["metadata"]["creationTimestamp"]
        reason = pods.cannot_start(found)
        beat = JobHeartbeat.model_validate({"job": name, "cannotStart": reason and reason[:500], "since": since})
        heartbeat(beat.to_manifest())
        await asyncio.sleep(next(intervals))
        job = await _find(api, name, uid)
    found = await _pods(api, name)
    if end["type"] == "Failed":
        how = (pods.failed_container(found[0])[1] if found else "") or end.get("message", "")
        message = f"The Job {name} failed: {mask.text(how)}{await _log_tail(api, job, found, mask)}"
        raise ApplicationError(message, type=FAILED, non_retryable=True)
    succeeded = [pod for pod in found if pod["status"].get("phase") == "Succeeded"]
    if not succeeded:
        raise _vanished(f"The Job {name} succeeded, but its pod was deleted before its output was recorded")
    await _mask_secrets(api, job["spec"]["template"], mask)
    return mask.json(pods.output(succeeded[0]))


async def stop(api: NamespacedKubeClient, name: str, workflow_id: str) -> str:
    """Deletes the Job, and returns once none of its pods runs. Returns the end of its log."""
    tail = ""
    if job := await api.get("jobs", name):
        # A rerun leaves its source's Jobs alone.
        if _annotation(job, WORKFLOW_ANNOTATION) != workflow_id:
            return ""
        tail = await _log_tail(api, job, await _pods(api, name), SecretMasker())
        await _delete(api, name)
    intervals = _poll_intervals()
    while await api.get("jobs", name) or not all(map(pods.has_stopped, await _pods(api, name))):
        await asyncio.sleep(next(intervals))
    return tail


async def delete_if_running(api: NamespacedKubeClient, name: str, workflow_id: str) -> None:
    job = await api.get("jobs", name)
    if job and not _terminal_condition(job) and _annotation(job, WORKFLOW_ANNOTATION) == workflow_id:
        await _delete(api, name)


async def release(api: NamespacedKubeClient, name: str, keep_seconds: int) -> None:
    with _unless_gone():
        await api.send("PATCH", "jobs", name, body={"spec": {"ttlSecondsAfterFinished": keep_seconds}})


async def _delete(api: NamespacedKubeClient, name: str) -> None:
    with _unless_gone():
        await api.send("DELETE", "jobs", name, body={"propagationPolicy": "Foreground"})


def _annotation(job: Object, name: str) -> str | None:
    annotations: dict[str, str] = job["metadata"].get("annotations", {})
    return annotations.get(name)


async def _find(api: NamespacedKubeClient, name: str, uid: str) -> Object:
    job: Object | None = await api.get("jobs", name)
    if (
        not job
        or job["metadata"]["uid"] != uid
        or ("deletionTimestamp" in job["metadata"] and not _terminal_condition(job))
    ):
        raise _vanished(f"The Job {name} was deleted before its outcome was recorded")
    return job


def _vanished(message: str) -> ApplicationError:
    return ApplicationError(message, type=VANISHED, non_retryable=True)


def _terminal_condition(job: Object) -> Object | None:
    conditions = job["status"].get("conditions", [])
    return next((c for c in conditions if c["type"] in ("Complete", "Failed") and c["status"] == "True"), None)


async def _pods(api: NamespacedKubeClient, name: str) -> list[Object]:
    listed = await api.get("pods", labelSelector=f"batch.kubernetes.io/job-name={name}")
    return list(listed["items"])


async def _mask_secrets(api: NamespacedKubeClient, template: Object, mask: SecretMasker) -> bool:
    """Adds the Secrets that the template uses to the mask. Returns whether all of them exist."""
    used = list(pods.secrets_used(template.get("spec")))
    found = {name: await api.secret(name) for name in dict(used)}
    for name, wanted in used:
        for key, value in (found[name] or {}).items():
            if wanted in (None, key):
                mask.add(value)
    return None not in found.values()


async def _log_tail(api: NamespacedKubeClient, job: Object, found: list[Object], mask: SecretMasker) -> str:
    if not found:
        return ""
    try:
        if not await _mask_secrets(api, job["spec"]["template"], mask):
            return "\nIts log is left out: a Secret that it names is missing, so its value cannot be masked."
        pod, container = found[0]["metadata"]["name"], pods.failed_container(found[0])[0]
        log = await api.send(
            "GET", "pods", pod, "log", container=container, tailLines=_TAIL_LINES, limitBytes=_LOG_BYTES
        )
    except KubernetesError as error:
        return f"\nIts log could not be read. {error.message}"
    if len(log) >= _LOG_BYTES:
        # The cut may have gone through a Secret.
        log = log.rpartition(b"\n")[0]
    tail = mask.text(log.decode(errors="replace")).rstrip()[-_TAIL_CHARACTERS:]
    return f"\nThe end of its log:\n{tail}" if tail else ""


def _poll_intervals() -> Iterator[float]:
    """Quick for a short Job, and light on the API server for a long one."""
    interval = 0.1
    while True:
        yield interval
        interval = min(interval * 1.1, 5)


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except KubernetesError as error:
        if error.status != 404:
            raise

"""Creates, follows and stops the Jobs of steps.

A Job is created suspended, and resumed only once its uid is in the run's history. So a Job that is missing at creation
has never run, and one that is missing afterwards may have.
"""

import asyncio
import json
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from perdure.definitions.containers import pods, secrets
from perdure.definitions.containers.job_logs import JobLogs, failure_tail
from perdure.definitions.containers.pods import RUN_ANNOTATION, WORKFLOW_ANNOTATION, annotation, terminal_condition
from perdure.definitions.containers.results import read_output
from perdure.definitions.containers.watch import JobWatch
from perdure.definitions.kube import KubernetesError, NamespacedKubeClient, Object, unless_gone
from perdure.definitions.masking import SecretMasker
from perdure.failures import ApplicationError
from perdure_model.definition.summary import JobHeartbeat

VANISHED = "JobVanished"
FAILED = "JobFailed"
INHERITED = "JobOfAnotherRun"

# The TTL of a finished Job whose outcome no run has recorded. A run that has no worker for longer stalls.
_UNRECORDED_TTL_SECONDS = 7 * 86400
# How often a service's container may restart, if its pod asks for restarts.
_SERVICE_RESTARTS = 6
# A heartbeat's reply is how a wait learns that its run was terminated. With many Jobs, each sends them less often.
_HEARTBEATS_PER_SECOND = 30
_MIN_HEARTBEAT_SECONDS = 3
_MAX_HEARTBEAT_SECONDS = 40


def inherited(name: str) -> ApplicationError:
    message = f"{name} belongs to the run that this one was copied from. The step begins again."
    return ApplicationError(message, type=INHERITED, non_retryable=True)


class Jobs:
    """All state is in the cluster, so any worker can take a Job over."""

    def __init__(self, watch: JobWatch, logs: JobLogs) -> None:
        self._watch = watch
        self._logs = logs

    async def create(self, api: NamespacedKubeClient, metadata: Object, template: Object, seconds: int | None) -> str:
        """Creates the Job, suspended, and returns its uid."""
        name = metadata["name"]
        # A worker that may not follow the Job should fail now, and not once it is running.
        await self._watch.check()
        spec = {"restartPolicy": "Never", **template["spec"]}
        is_service = _is_service(metadata)
        job = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata,
            "spec": {
                "suspend": True,
                "backoffLimit": _SERVICE_RESTARTS if is_service and spec["restartPolicy"] == "OnFailure" else 0,
                "activeDeadlineSeconds": None if is_service else seconds,
                "ttlSecondsAfterFinished": _UNRECORDED_TTL_SECONDS,
                "template": {**template, "spec": spec},
            },
        }
        try:
            created = await api.send("POST", "jobs", body=job, fieldValidation="Strict")
        except KubernetesError as error:
            # A conflict on a ResourceQuota has this status too, and leaves no Job.
            if error.status != 409 or not (earlier := await api.get("jobs", name)):
                raise
            if annotation(earlier, RUN_ANNOTATION) != metadata["annotations"][RUN_ANNOTATION]:
                raise inherited(name) from None
            return str(earlier["metadata"]["uid"])
        return str(json.loads(created)["metadata"]["uid"])

    async def refuse_inherited(
        self, api: NamespacedKubeClient, name: str, origin_run_id: str | None, workflow_id: str, run_id: str
    ) -> None:
        """Raises if the Job is that of a run which this one was copied from, unless its result is one to keep."""
        if origin_run_id == run_id:
            return
        job = await api.get("jobs", name)
        # A history that revision 1's worker wrote does not name the origin run.
        if job and not origin_run_id:
            origin_run_id = annotation(job, RUN_ANNOTATION)
        if not origin_run_id or origin_run_id == run_id:
            return
        if job and annotation(job, WORKFLOW_ANNOTATION) != workflow_id:
            # A rerun keeps the results of earlier steps that went on to succeed.
            if (end := terminal_condition(job)) and end["type"] == "Complete":
                return
        elif job and not terminal_condition(job):
            # After a reset, the new Job must not run beside the old one.
            await self.stop(api, name, workflow_id)
        raise inherited(name)

    async def wait(self, api: NamespacedKubeClient, name: str, uid: str, heartbeat: Callable[[Object], None]) -> Any:
        """Resumes the Job, and waits for its output; or, if it is a service, until it is ready."""
        beat = {"job": name, "since": datetime.now(UTC).isoformat()}

        def report(latest: Object) -> None:
            nonlocal beat
            beat = latest or beat
            heartbeat(beat)

        # In a task of its own, so that heartbeats go on while a request waits for its turn.
        heartbeats = asyncio.create_task(self._repeat(partial(report, {})))
        try:
            with self._watch.following(name) as changed:
                return await self._follow(api, name, uid, changed, report)
        finally:
            heartbeats.cancel()

    async def stop(self, api: NamespacedKubeClient, name: str, workflow_id: str) -> str:
        """Deletes the Job, and returns once none of its pods runs. Returns the end of its log."""
        tail = ""
        with self._watch.following(name) as changed:
            if job := await api.get("jobs", name):
                # A rerun leaves its source's Jobs alone.
                if annotation(job, WORKFLOW_ANNOTATION) != workflow_id:
                    return ""
                tail = await failure_tail(api, job, await pods.of_job(api, name), SecretMasker())
                await self._delete(api, job)
            while await api.get("jobs", name) or not all(map(pods.has_stopped, await pods.of_job(api, name))):
                await self._watch.check()
                await changed.wait()
                changed.clear()
        return tail

    async def delete_if_running(self, api: NamespacedKubeClient, name: str, workflow_id: str) -> None:
        job = await api.get("jobs", name)
        if job and not terminal_condition(job) and annotation(job, WORKFLOW_ANNOTATION) == workflow_id:
            await self._delete(api, job)

    async def release(self, api: NamespacedKubeClient, name: str, keep_seconds: int) -> None:
        with unless_gone():
            await api.send("PATCH", "jobs", name, body={"spec": {"ttlSecondsAfterFinished": keep_seconds}})

    async def _follow(
        self, api: NamespacedKubeClient, name: str, uid: str, changed: asyncio.Event, report: Callable[[Object], None]
    ) -> Any:
        await self._watch.check()
        changed.clear()
        job, mask = await _find(api, name, uid), SecretMasker()
        await secrets.add_to_mask(api, job, mask)
        if job["spec"].get("suspend"):
            await api.send("PATCH", "jobs", name, body={"metadata": {"uid": uid}, "spec": {"suspend": False}})
        while not terminal_condition(job):
            # It has no pod yet if it was suspended, and the change that resumed it is about to wake this loop.
            found = [] if job["spec"].get("suspend") else await pods.of_job(api, name)
            if _is_service(job["metadata"]) and (ready := next(filter(pods.is_ready, found), None)):
                return {"host": ready["status"]["podIP"]}
            report(_heartbeat(job, found))
            await changed.wait()
            changed.clear()
            await self._watch.check()
            job = await _find(api, name, uid)
        return await self._outcome(api, job, mask)

    async def _repeat(self, heartbeat: Callable[[], None]) -> None:
        while True:
            seconds = max(len(self._watch) / _HEARTBEATS_PER_SECOND, _MIN_HEARTBEAT_SECONDS)
            await asyncio.sleep(min(seconds, _MAX_HEARTBEAT_SECONDS))
            heartbeat()

    async def _outcome(self, api: NamespacedKubeClient, job: Object, mask: SecretMasker) -> Any:
        name, end = job["metadata"]["name"], terminal_condition(job)
        assert end
        found = await pods.of_job(api, name)
        await self._logs.save(api, job, found, mask)
        if end["type"] == "Failed":
            ending = pods.ending(found[0], pods.main_container(job)) if found else pods.Ending("", "", None)
            how = mask.text(ending.how or end.get("message", ""))
            message = f"The Job {name} failed: {how}{await failure_tail(api, job, found, mask)}"
            # A step that retries on its own program's exit codes must not take a helper's for one.
            has_code = ending.exit_code is not None and not ending.container.startswith(pods.HELPER_PREFIX)
            details = [{"exitCode": ending.exit_code}] if has_code else []
            raise ApplicationError(message, *details, type=FAILED, non_retryable=True)
        if _is_service(job["metadata"]):
            message = f"The service {name} ended before it was ready.{await failure_tail(api, job, found, mask)}"
            raise ApplicationError(message, type=FAILED, non_retryable=True)
        succeeded = [pod for pod in found if pod["status"].get("phase") == "Succeeded"]
        if succeeded:
            await secrets.add_to_mask(api, job, mask)
            with unless_gone():
                return await read_output(api, job, succeeded[0], mask)
        raise _vanished(f"The Job {name} succeeded, but its pod was deleted before its output was recorded")

    async def _delete(self, api: NamespacedKubeClient, job: Object) -> None:
        name = job["metadata"]["name"]
        await self._logs.save(api, job, await pods.of_job(api, name), SecretMasker())
        with unless_gone():
            await api.send("DELETE", "jobs", name, body={"propagationPolicy": "Foreground"})


def _is_service(metadata: Object) -> bool:
    return pods.OWNER_LABEL in metadata.get("labels", {})


def _heartbeat(job: Object, found: list[Object]) -> Object:
    since, reason = (found[0] if found else job)["metadata"]["creationTimestamp"], pods.cannot_start(found)
    fields = {"job": job["metadata"]["name"], "cannotStart": reason and reason[:500], "since": since}
    return JobHeartbeat.model_validate(fields).to_manifest()


async def _find(api: NamespacedKubeClient, name: str, uid: str) -> Object:
    job: Object | None = await api.get("jobs", name)
    if (
        not job
        or job["metadata"]["uid"] != uid
        or ("deletionTimestamp" in job["metadata"] and not terminal_condition(job))
    ):
        raise _vanished(f"The Job {name} was deleted before its outcome was recorded")
    return job


def _vanished(message: str) -> ApplicationError:
    return ApplicationError(message, type=VANISHED, non_retryable=True)

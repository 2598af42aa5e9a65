"""Reading Jobs and pods, as the API server gives them, and the names that Perdure puts in them."""

from typing import Any, NamedTuple

from perdure.definitions.kube import NamespacedKubeClient, Object
from perdure.definitions.outputs import parse_output
from perdure.failures import ApplicationError

MANAGED_BY = ("app.kubernetes.io/managed-by", "perdure")
JOB_NAME_LABEL = "batch.kubernetes.io/job-name"
# On a service's Job and on a volume: the id of the first run of the chain that they last no longer than.
OWNER_LABEL = "perdure.io/owner"

WORKFLOW_ANNOTATION = "perdure.io/workflow-id"
RUN_ANNOTATION = "perdure.io/run-id"
MAIN_ANNOTATION = "perdure.io/main-container"
# How to read what the container RESULT_CONTAINER prints.
FORMAT_ANNOTATION = "perdure.io/result-format"

# The containers that Perdure adds have this prefix.
HELPER_PREFIX = "perdure-"
RESULT_CONTAINER = "perdure-result"
FETCH_CONTAINER = "perdure-fetch"
KEEP_CONTAINER = "perdure-keep"

# The kubelet keeps this much of one container's termination message, and of all of a pod's together.
_MESSAGE_BYTES = 4096
_POD_MESSAGE_BYTES = 12 * 1024
_STARTING = ("ContainerCreating", "PodInitializing")


class Ending(NamedTuple):
    # The container whose log tells most about a failure.
    container: str
    how: str
    exit_code: int | None


async def of_job(api: NamespacedKubeClient, name: str) -> list[Object]:
    listed = await api.get("pods", labelSelector=f"{JOB_NAME_LABEL}={name}")
    return list(listed["items"])


def annotation(found: Object, name: str) -> str | None:
    annotations: dict[str, str] = found["metadata"].get("annotations", {})
    return annotations.get(name)


def main_container(job: Object) -> str:
    return annotation(job, MAIN_ANNOTATION) or str(job["spec"]["template"]["spec"]["containers"][0]["name"])


def terminal_condition(job: Object) -> Object | None:
    conditions = job["status"].get("conditions", [])
    return next((c for c in conditions if c["type"] in ("Complete", "Failed") and c["status"] == "True"), None)


def container_state(pod: Object, name: str) -> Object:
    """Empty until the kubelet has reported the container."""
    return next((container["state"] for container in _statuses(pod) if container["name"] == name), {})


def is_ready(pod: Object) -> bool:
    return any(each["type"] == "Ready" and each["status"] == "True" for each in pod["status"].get("conditions", []))


def has_stopped(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def cannot_start(pods: list[Object]) -> str | None:
    """Why the pod has not started, or None once a container runs. A pod that is merely slow has a reason too."""
    if not pods:
        return "no pod has been created; see the Job's events"
    status = pods[0]["status"]
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return _reason(condition)
    states = [container["state"] for container in _statuses(pods[0])]
    waiting = [state["waiting"] for state in states if "waiting" in state]
    if stuck := [state for state in waiting if state.get("reason") not in _STARTING]:
        return _reason(stuck[0])
    if status.get("phase") == "Pending" and len(waiting) == len(states):
        return _reason(waiting[0]) if waiting else "Pending"
    return None


def ending(pod: Object, main: str) -> Ending:
    # A sidecar is stopped once the other containers have ended, so its exit code says nothing.
    sidecars = [each["name"] for each in pod["spec"].get("initContainers", []) if each.get("restartPolicy") == "Always"]
    for container in _statuses(pod):
        if container["name"] in sidecars:
            continue
        if (ended := container["state"].get("terminated")) and ended["exitCode"]:
            # A container that could not be started has no log, only this message.
            why = _reason(ended) if ended.get("reason") == "StartError" else ended.get("reason", "Error")
            how = f"container {container['name']} exited with code {ended['exitCode']} ({why})"
            # The pod has a reason if it was evicted, as it is when a volume outgrows its limit.
            return Ending(container["name"], ". ".join(filter(None, [how, _reason(pod["status"])])), ended["exitCode"])
    return Ending(main, _reason(pod["status"]), None)


def termination_message(pod: Object, name: str) -> Any:
    message = container_state(pod, name).get("terminated", {}).get("message", "")
    limit = min(_MESSAGE_BYTES, _POD_MESSAGE_BYTES // len(_statuses(pod)))
    # What is left of a message that was cut can still be JSON, so only its length tells.
    if len(message.encode()) >= limit:
        raise ApplicationError(
            f"The termination message reached Kubernetes' limit of {limit} bytes, and was truncated. "
            "A script's result may be larger.",
            type="InvalidOutput",
            non_retryable=True,
        )
    return parse_output(message, "The termination message") if message.strip() else None


def _statuses(pod: Object) -> list[Object]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _reason(status: Object) -> str:
    return ": ".join(status[field] for field in ("reason", "message") if status.get(field))

"""Reading pod templates and pods, as the API server gives them."""

from collections.abc import Iterator
from typing import Any

from perdure.definitions.outputs import parse_output
from perdure.failures import ApplicationError

# The kubelet keeps this much of one container's termination message, and of all of a pod's together.
_MESSAGE_BYTES = 4096
_POD_MESSAGE_BYTES = 12 * 1024
_STARTING = ("ContainerCreating", "PodInitializing")

Object = dict[str, Any]


def secrets_used(value: Any) -> Iterator[tuple[str, str | None]]:
    """Each Secret that a pod can read, with the key if it takes only one. Pull secrets never reach a container."""
    if isinstance(value, list):
        for each in value:
            yield from secrets_used(each)
    elif isinstance(value, dict):
        for field, each in value.items():
            if field in ("secretKeyRef", "secretRef", "secret", "nodePublishSecretRef") and isinstance(each, dict):
                if name := each.get("name") or each.get("secretName"):
                    yield str(name), each.get("key")
            else:
                yield from secrets_used(each)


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
    if status.get("phase") == "Pending" and not any("running" in state for state in states):
        return _reason(waiting[0]) if waiting else "Pending"
    return None


def failed_container(pod: Object) -> tuple[str, str]:
    """The container whose log tells most about a failure, and how it ended."""
    # A sidecar is stopped once the other containers have ended, so its exit code says nothing.
    sidecars = [each["name"] for each in pod["spec"].get("initContainers", []) if each.get("restartPolicy") == "Always"]
    for container in _statuses(pod):
        if container["name"] in sidecars:
            continue
        if (ended := container["state"].get("terminated")) and ended["exitCode"]:
            # A container that could not be started has no log, only this message.
            why = _reason(ended) if ended.get("reason") == "StartError" else ended.get("reason", "Error")
            return container["name"], f"container {container['name']} exited with code {ended['exitCode']} ({why})"
    return pod["spec"]["containers"][0]["name"], _reason(pod["status"])


def output(pod: Object) -> Any:
    name = pod["spec"]["containers"][0]["name"]
    state = next(container["state"] for container in _statuses(pod) if container["name"] == name)
    message = state.get("terminated", {}).get("message", "")
    limit = min(_MESSAGE_BYTES, _POD_MESSAGE_BYTES // len(_statuses(pod)))
    # What is left of a message that was cut can still be JSON, so only its length tells.
    if len(message.encode()) >= limit:
        raise ApplicationError(
            f"The termination message reached Kubernetes' limit of {limit} bytes, and was truncated.",
            type="InvalidOutput",
            non_retryable=True,
        )
    return parse_output(message, "The termination message") if message.strip() else None


def _statuses(pod: Object) -> list[Object]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _reason(status: Object) -> str:
    return ": ".join(status[field] for field in ("reason", "message") if status.get(field))

"""Checks on requests that need no state."""

import functools
from collections.abc import Callable
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from temporalio.api.common.v1 import Priority, RetryPolicy
from temporalio.api.enums.v1 import WorkflowIdConflictPolicy as Conflict
from temporalio.api.enums.v1 import WorkflowIdReusePolicy as Reuse
from temporalio.api.failure.v1 import Failure
from temporalio.api.workflow.v1 import VersioningOverride
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_protocol import limits
from perdure_protocol.callback_tokens import check_callbacks
from perdure_protocol.conversions import nanos
from perdure_protocol.errors import InvalidArgument, Unimplemented
from perdure_protocol.large_values import SET_STORAGE
from perdure_protocol.standalone import check_not_standalone

_MAX_STEPS_IN_HINT = 20
_MAX_PAYLOAD_BYTES = limits.PAYLOAD_BYTES + limits.PAYLOAD_FRAMING_BYTES


def check_name(what: str, name: str, *, required: bool = True) -> None:
    if required and not name:
        raise InvalidArgument(f"{what} is not set.")
    # A character takes at most four bytes, so a short name need not be encoded.
    if len(name) * 4 > limits.NAME_BYTES and len(name.encode()) > limits.NAME_BYTES:
        raise InvalidArgument(f"{what} is longer than the limit of {limits.NAME_BYTES} bytes.")


def is_too_large(message: Message) -> bool:
    return message.ByteSize() > _MAX_PAYLOAD_BYTES


def check_size(what: str, message: Message) -> int:
    """Returns the size."""
    size = message.ByteSize()
    if size > _MAX_PAYLOAD_BYTES:
        problem = f"{what} is {size} bytes, which exceeds the size limit of {limits.PAYLOAD_BYTES}."
        raise InvalidArgument(f"{problem} {SET_STORAGE}")
    return size


def trim_causes(failure: Failure) -> None:
    """Drops the deepest causes, since a record that is nested too deeply could be written but not parsed."""
    for _ in range(limits.FAILURE_DEPTH):
        if not failure.HasField("cause"):
            return
        failure = failure.cause
    failure.ClearField("cause")


def check_fields(message: Message, unsupported: frozenset[str] = frozenset(), *, is_small: bool = False) -> None:
    """Checks every field that is set, by its type, so that a field that Temporal adds is checked too.

    Measuring a message serializes it. Pass `is_small` if it is known to be within `limits.NAME_BYTES`.
    """
    checks = _checks_for(message.DESCRIPTOR, unsupported, not is_small and message.ByteSize() > limits.NAME_BYTES)
    if checks:
        for field, value in message.ListFields():
            if field in checks:
                checks[field](value)


@functools.cache
def _checks_for(kind: Any, unsupported: frozenset[str], is_large: bool) -> dict[object, Callable[[Any], object]]:
    """The check for each field of a message type. Size checks are skipped for a message that is too small to fail."""
    checks: dict[object, Callable[[Any], object]] = {}
    for field in kind.fields:
        type_name = field.message_type.name if field.message_type else ""
        if field.name in unsupported:
            checks[field] = functools.partial(_refuse, field.name)
        elif type_name == "Callback":
            checks[field] = check_callbacks
        elif field.is_repeated:
            continue
        elif type_name == "Duration":
            checks[field] = functools.partial(_check_duration, field.name)
        elif type_name in _CHECKS_BY_TYPE:
            checks[field] = _CHECKS_BY_TYPE[type_name]
        elif is_large and type_name:
            checks[field] = functools.partial(check_size, field.name)
        elif is_large and field.type == field.TYPE_STRING:
            checks[field] = functools.partial(check_name, field.name)
    return checks


def _refuse(name: str, value: object) -> None:
    raise Unimplemented(f"Perdure does not support {name}.")


def _check_duration(name: str, value: Duration) -> None:
    if value.seconds < 0 or value.nanos < 0:
        raise InvalidArgument(f"{name} is negative.")


def _check_failure(failure: Failure) -> None:
    trim_causes(failure)
    check_size("The failure", failure)


UNSUPPORTED_AT_START = frozenset({"time_skipping_config", "time_skipping_state_propagation", "session_options"})


def check_start(request: StartWorkflowExecutionRequest) -> None:
    check_name("workflow_id", request.workflow_id)
    check_not_standalone(request.workflow_id)
    check_name("workflow_type", request.workflow_type.name)
    check_name("task_queue", request.task_queue.name)
    check_fields(request, UNSUPPORTED_AT_START)
    reuse, conflict = request.workflow_id_reuse_policy, request.workflow_id_conflict_policy
    if conflict and reuse == Reuse.WORKFLOW_ID_REUSE_POLICY_TERMINATE_IF_RUNNING:
        raise InvalidArgument("The id reuse policy TERMINATE_IF_RUNNING cannot be used with an id conflict policy.")
    if (
        reuse
        and reuse == Reuse.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE
        and conflict == Conflict.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING
    ):
        raise InvalidArgument("The id reuse policy REJECT_DUPLICATE cannot be used with TERMINATE_EXISTING.")
    if request.cron_schedule and nanos(request.workflow_start_delay):
        raise InvalidArgument("cron_schedule and workflow_start_delay cannot be used together.")


def check_priority(priority: Priority) -> None:
    if priority.priority_key < 0 or not priority.fairness_weight >= 0:
        raise InvalidArgument("A priority key or fairness weight cannot be negative.")
    check_name("fairness_key", priority.fairness_key, required=False)


def check_versioning_override(override: VersioningOverride) -> None:
    if override.HasField("one_time") or not override.WhichOneof("override"):
        raise Unimplemented("Perdure supports the versioning overrides `pinned` and `auto_upgrade` only.")
    if override.HasField("pinned"):
        check_name("The pinned deployment name", override.pinned.version.deployment_name)
        check_name("The pinned build id", override.pinned.version.build_id)


def _check_retry_policy(policy: RetryPolicy) -> None:
    initial, maximum = nanos(policy.initial_interval), nanos(policy.maximum_interval)
    if initial < 0 or maximum < 0 or policy.maximum_attempts < 0:
        raise InvalidArgument("A retry policy's intervals and maximum_attempts cannot be negative.")
    if policy.maximum_attempts == 1:
        return
    if policy.backoff_coefficient and not policy.backoff_coefficient >= 1:
        raise InvalidArgument("A retry policy's backoff_coefficient cannot be less than 1.")
    if 0 < maximum < initial:
        raise InvalidArgument("A retry policy's maximum_interval cannot be less than its initial_interval.")


_CHECKS_BY_TYPE: dict[str, Callable[[Any], object]] = {
    "RetryPolicy": _check_retry_policy,
    "Priority": check_priority,
    "VersioningOverride": check_versioning_override,
    "Failure": _check_failure,
}


def steps_hint(steps: list[tuple[int, str]]) -> str:
    """Tells someone where a rerun could begin. Each step is its event id and its name."""
    listed = ", ".join(f"{event_id} ({name[:100]})" for event_id, name in steps[:_MAX_STEPS_IN_HINT])
    return f"Its activities, timers and children begin at these events: {listed or 'none'}."

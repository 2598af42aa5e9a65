"""The failures of Nexus handlers: which are retried, and how to read the form that older SDKs send."""

import contextlib

from google.protobuf import json_format
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import NexusHandlerErrorRetryBehavior as RetryBehavior
from temporalio.api.failure.v1 import Failure, NexusHandlerFailureInfo
from temporalio.api.nexus import v1 as nexus

from perdure_protocol.large_values import REFERENCE

# The other types of handler error, even unknown ones, are retried.
_FINAL_ERRORS = frozenset(
    {"BAD_REQUEST", "UNAUTHENTICATED", "UNAUTHORIZED", "NOT_FOUND", "CONFLICT", "NOT_IMPLEMENTED"}
)


def handler_error(kind: str, message: str) -> Failure:
    return Failure(message=message, source="Server", nexus_handler_failure_info=NexusHandlerFailureInfo(type=kind))


def for_reference(value: Payload) -> Failure | None:
    """The refusal of a reference to a stored value, which must stay in its namespace."""
    if value.metadata.get("encoding") != REFERENCE:
        return None
    return handler_error("BAD_REQUEST", "A Nexus operation's input or result cannot be a reference to a stored value.")


def is_retryable(failure: Failure) -> bool:
    info = failure.nexus_handler_failure_info
    if info.retry_behavior:
        return info.retry_behavior == RetryBehavior.NEXUS_HANDLER_ERROR_RETRY_BEHAVIOR_RETRYABLE
    return info.type not in _FINAL_ERRORS


def from_handler_error(error: nexus.HandlerError) -> Failure:
    info = NexusHandlerFailureInfo(type=error.error_type, retry_behavior=error.retry_behavior)
    cause = _from_nexus(error.failure)
    return Failure(message=cause.message, nexus_handler_failure_info=info, cause=cause)


def from_operation_error(error: nexus.UnsuccessfulOperationError) -> Failure:
    failure = _from_nexus(error.failure)
    if error.operation_state == "canceled":
        failure.canceled_failure_info.SetInParent()
    return failure


def _from_nexus(original: nexus.Failure) -> Failure:
    """SDKs put all of Temporal's failure but its message into the details, as JSON."""
    failure = Failure()
    if original.metadata.get("type") == Failure.DESCRIPTOR.full_name:
        with contextlib.suppress(json_format.ParseError, ValueError):
            json_format.Parse(original.details, failure, ignore_unknown_fields=True)
    if not failure.WhichOneof("failure_info"):
        failure.application_failure_info.type = "NexusFailure"
    failure.message = original.message
    failure.stack_trace = original.stack_trace or failure.stack_trace
    return failure

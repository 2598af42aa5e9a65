"""The error for a request that the store has no room for. Clients retry it."""

from temporalio.api.enums.v1 import ResourceExhaustedCause, ResourceExhaustedScope
from temporalio.api.errordetails.v1 import ResourceExhaustedFailure

from perdure_protocol.errors import CallError, ResourceExhausted

_CAUSE = ResourceExhaustedCause.RESOURCE_EXHAUSTED_CAUSE_PERSISTENCE_STORAGE_LIMIT


def storage_limit(message: str) -> ResourceExhausted:
    detail = ResourceExhaustedFailure(cause=_CAUSE, scope=ResourceExhaustedScope.RESOURCE_EXHAUSTED_SCOPE_SYSTEM)
    return ResourceExhausted(message, detail)


def budget_limit(message: str) -> ResourceExhausted:
    """Only the request's namespace has no room."""
    detail = ResourceExhaustedFailure(cause=_CAUSE, scope=ResourceExhaustedScope.RESOURCE_EXHAUSTED_SCOPE_NAMESPACE)
    return ResourceExhausted(message, detail)


def is_storage_limit(error: CallError) -> bool:
    detail = error.detail(ResourceExhaustedFailure)
    return detail is not None and detail.cause == _CAUSE

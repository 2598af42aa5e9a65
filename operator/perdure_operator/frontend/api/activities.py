"""Calls on one activity, which Frontend forwards to the History host that owns the activity's run."""

from functools import partial
from typing import Any

from temporalio.api.errordetails.v1 import NotFoundFailure

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_protocol.calls import activities
from perdure_protocol.endpoint import Call, Handlers, Response, Routes
from perdure_protocol.errors import NotFound
from perdure_protocol.validation import check_name

_FORWARDED: list[Call[Any, Any]] = [
    activities.PAUSE,
    activities.UNPAUSE,
    activities.RESET,
    activities.UPDATE,
    activities.START,
    activities.DESCRIBE,
    activities.POLL,
    activities.CANCEL,
    activities.TERMINATE,
    activities.DELETE,
]


def register(handlers: Handlers, routes: Routes, namespaces: NamespaceRegistry) -> None:
    for call in _FORWARDED:
        handlers.add(call, partial(_forward, routes, namespaces, call))


async def _forward(routes: Routes, namespaces: NamespaceRegistry, call: Call[Any, Response], request: Any) -> Response:
    check_name("activity_id", request.activity_id)
    workflow_id, is_standalone = activities.workflow_id_of(request), not getattr(request, "workflow_id", "")
    check_name("activity_id, with the prefix of its run's id," if is_standalone else "workflow_id", workflow_id)
    await namespaces.get(request.namespace)
    try:
        return await routes.history(request.namespace, workflow_id).call(call, request)
    except NotFound as error:
        if is_standalone and error.detail(NotFoundFailure) is not None:
            raise NotFound(f"activity not found for ID: {request.activity_id}", NotFoundFailure()) from None
        raise

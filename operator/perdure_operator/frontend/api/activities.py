"""Calls on one activity or one standalone Nexus operation, which Frontend forwards to the owner of its run."""

from collections.abc import Callable
from functools import partial
from typing import Any

from temporalio.api.errordetails.v1 import NotFoundFailure

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_protocol.calls import activities, nexus
from perdure_protocol.endpoint import Call, Handlers, Response, Routes
from perdure_protocol.errors import NotFound
from perdure_protocol.validation import check_name

_ON_OPERATIONS: list[Call[Any, Any]] = [
    nexus.START,
    nexus.DESCRIBE,
    nexus.POLL,
    nexus.CANCEL,
    nexus.TERMINATE,
    nexus.DELETE,
]
_ON_ACTIVITIES: list[Call[Any, Any]] = [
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
    for call in _ON_ACTIVITIES:
        handlers.add(call, partial(_forward, routes, namespaces, "activity", activities.workflow_id_of, call))
    for call in _ON_OPERATIONS:
        handlers.add(call, partial(_forward, routes, namespaces, "operation", nexus.workflow_id_of, call))


async def _forward(
    routes: Routes,
    namespaces: NamespaceRegistry,
    kind: str,
    workflow_id_of: Callable[[Any], str],
    call: Call[Any, Response],
    request: Any,
) -> Response:
    id = getattr(request, f"{kind}_id")
    check_name(f"{kind}_id", id)
    workflow_id, is_standalone = workflow_id_of(request), not getattr(request, "workflow_id", "")
    check_name(f"{kind}_id, with the prefix of its run's id," if is_standalone else "workflow_id", workflow_id)
    await namespaces.get(request.namespace)
    try:
        return await routes.history(request.namespace, workflow_id).call(call, request)
    except NotFound as error:
        if is_standalone and error.detail(NotFoundFailure) is not None:
            raise NotFound(f"{kind} not found for ID: {id}", NotFoundFailure()) from None
        raise

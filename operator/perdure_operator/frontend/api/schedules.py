"""Validates the calls on one schedule, and forwards them to the History host that owns it."""

from functools import partial
from typing import Any

from temporalio.api.enums.v1 import WorkflowIdReusePolicy
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_protocol.calls import schedules as calls
from perdure_protocol.conversions import time_text
from perdure_protocol.endpoint import Call, Handlers, Routes, routed_calls
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.imports_pb2 import ImportScheduleRequest
from perdure_protocol.search_attributes import is_removal, validate_and_type
from perdure_protocol.validation import check_name, check_start

_Defining = api.CreateScheduleRequest | api.UpdateScheduleRequest | ImportScheduleRequest


def register(handlers: Handlers, routes: Routes, namespaces: NamespaceRegistry) -> None:
    async def route(call: Call[Any, Any], request: Any) -> Any:
        schedule_id = getattr(request, call.route)
        check_name(call.route, schedule_id)
        if call in (calls.CREATE_SCHEDULE, calls.UPDATE_SCHEDULE, calls.IMPORT_SCHEDULE):
            request = await _validated(request, namespaces)
        else:
            await namespaces.get(request.namespace)
        return await routes.history(request.namespace, schedule_id).call(call, request)

    for call in routed_calls(calls):
        handlers.add(call, partial(route, call))


async def _validated(given: _Defining, namespaces: NamespaceRegistry) -> _Defining:
    """Returns a copy with typed search attributes. Refuses now an action that would fail to start when due."""
    registered = (await namespaces.refresh(given.namespace)).search_attributes
    request = type(given).FromString(given.SerializeToString())
    workflow = request.schedule.action.start_workflow
    if not workflow.workflow_id:
        raise InvalidArgument("A schedule needs an action that starts a workflow, with a workflow id.")
    if workflow.cron_schedule:
        raise InvalidArgument("A scheduled workflow cannot have a cron schedule of its own.")
    if workflow.workflow_id_reuse_policy > WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE:
        raise InvalidArgument("A scheduled workflow cannot have an id reuse policy.")
    for attributes in (request.search_attributes, workflow.search_attributes):
        validate_and_type(attributes, registered)
        for name in [name for name, payload in attributes.indexed_fields.items() if is_removal(payload)]:
            del attributes.indexed_fields[name]
    start = calls.start_request(request.namespace, request.schedule_id, workflow, 0)
    start.workflow_id += f"-{time_text(0)}"
    validate_and_type(start.search_attributes, registered)
    check_start(start)
    return request

"""Calls that Frontend passes to the History host that owns the workflow."""

import functools
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any

from google.protobuf.message import Message
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_operator.frontend.api.definitions import DefinitionRegistry
from perdure_operator.frontend.api.tombstones import Tombstones
from perdure_protocol import calls
from perdure_protocol.calls import admin
from perdure_protocol.conversions import convert, read_token
from perdure_protocol.endpoint import Call, Handlers, Request, Response, Routes, define
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.proto.repair_pb2 import PurgeRequest, PurgeResponse
from perdure_protocol.proto.roles_pb2 import TaskToken
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest, CompleteAndContinueResponse
from perdure_protocol.validation import check_name

# Where each request keeps its workflow id.
_BY_WORKFLOW_ID: dict[str, tuple[Call[Any, Any], ...]] = {
    "workflow_id": (calls.PAUSE, calls.UNPAUSE, calls.WATCH_RUN, admin.VERIFY),
    "new_workflow_id": (admin.RERUN,),
    "workflow_execution.workflow_id": (
        calls.SIGNAL,
        calls.CANCEL,
        calls.TERMINATE,
        calls.RESET,
        calls.UPDATE,
        calls.UPDATE_OPTIONS,
    ),
    "execution.workflow_id": (
        calls.DESCRIBE,
        calls.QUERY,
        calls.GET_HISTORY,
        calls.GET_HISTORY_REVERSE,
        calls.RESET_STICKY,
    ),
    "update_ref.workflow_execution.workflow_id": (calls.POLL_UPDATE,),
}

_BY_TASK_TOKEN: tuple[Call[Any, Any], ...] = (
    calls.COMPLETE_WORKFLOW_TASK,
    calls.FAIL_WORKFLOW_TASK,
    calls.ANSWER_QUERY,
    calls.HEARTBEAT,
    calls.COMPLETE_ACTIVITY,
    calls.FAIL_ACTIVITY,
    calls.CONFIRM_ACTIVITY_CANCELED,
    calls.RECLAIM_TASK,
    calls.RELEASE_TASK,
)

# Each is the call that it maps to, with a token made from the activity's id.
_BY_ACTIVITY_ID: dict[Call[Any, Any], Call[Any, Any]] = {
    define(api.RecordActivityTaskHeartbeatByIdRequest, api.RecordActivityTaskHeartbeatByIdResponse): calls.HEARTBEAT,
    define(api.RespondActivityTaskCompletedByIdRequest, api.RespondActivityTaskCompletedByIdResponse): (
        calls.COMPLETE_ACTIVITY
    ),
    define(api.RespondActivityTaskFailedByIdRequest, api.RespondActivityTaskFailedByIdResponse): calls.FAIL_ACTIVITY,
    define(api.RespondActivityTaskCanceledByIdRequest, api.RespondActivityTaskCanceledByIdResponse): (
        calls.CONFIRM_ACTIVITY_CANCELED
    ),
}


class RunCalls:
    def __init__(
        self, routes: Routes, namespaces: NamespaceRegistry, definitions: DefinitionRegistry, tombstones: Tombstones
    ) -> None:
        self._routes = routes
        self._namespaces = namespaces
        self._definitions = definitions
        self._tombstones = tombstones

    def register(self, handlers: Handlers) -> None:
        for path, group in _BY_WORKFLOW_ID.items():
            for call in group:
                handlers.add(call, functools.partial(self._by_workflow_id, call, attrgetter(path)))
        for call in _BY_TASK_TOKEN:
            handlers.add(call, functools.partial(self._by_task_token, call))
        for outer, inner in _BY_ACTIVITY_ID.items():
            handlers.add(outer, functools.partial(self._by_activity_id, outer, inner))
        handlers.add(calls.START, self._start)
        handlers.add(calls.SIGNAL_WITH_START, self._signal_with_start)
        handlers.add(calls.UPDATE_WITH_START, self._update_with_start)
        handlers.add(calls.COMPLETE_AND_CONTINUE, self._advance)
        handlers.add(calls.DELETE, self._delete)
        handlers.add(admin.PURGE, self._purge)

    async def _pass_on(
        self, call: Call[Request, Response], request: Request, namespace: str, workflow_id: str
    ) -> Response:
        check_name("workflow_id", workflow_id)
        await self._namespaces.get(namespace)
        return await self._routes.history(namespace, workflow_id).call(call, request)

    def _by_workflow_id(
        self, call: Call[Any, Response], workflow_id: Callable[[Any], str], request: Any
    ) -> Awaitable[Response]:
        return self._pass_on(call, request, request.namespace, workflow_id(request))

    def _by_task_token(self, call: Call[Any, Response], request: Any) -> Awaitable[Response]:
        return self._to_holder(call, request, request)

    def _to_holder(self, call: Call[Request, Response], request: Request, answer: Any) -> Awaitable[Response]:
        token = read_token(answer.task_token)
        namespace = token.namespace
        if answer.namespace not in ("", token.worker_namespace or namespace):
            raise InvalidArgument("The task token is from another namespace.")
        return self._pass_on(call, request, namespace, token.workflow_id)

    async def _by_activity_id(self, outer: Call[Any, Response], inner: Call[Any, Message], request: Any) -> Response:
        check_name("activity_id", request.activity_id)
        token = convert(request, TaskToken).SerializeToString()
        response = await self._pass_on(
            inner, convert(request, inner.request, task_token=token), request.namespace, request.workflow_id
        )
        return convert(response, outer.response)

    def _advance(self, request: CompleteAndContinueRequest) -> Awaitable[CompleteAndContinueResponse]:
        answer = request.activity if request.HasField("activity") else request.workflow_task
        return self._to_holder(calls.COMPLETE_AND_CONTINUE, request, answer)

    async def _start(self, request: api.StartWorkflowExecutionRequest) -> api.StartWorkflowExecutionResponse:
        await self._definitions.resolve(request)
        return await self._pass_on(calls.START, request, request.namespace, request.workflow_id)

    async def _signal_with_start(
        self, request: api.SignalWithStartWorkflowExecutionRequest
    ) -> api.SignalWithStartWorkflowExecutionResponse:
        start = convert(request, api.StartWorkflowExecutionRequest)
        await self._definitions.resolve(start)
        for field, value in convert(start, type(request)).ListFields():
            if field.message_type and not field.is_repeated:
                getattr(request, field.name).CopyFrom(value)
        return await self._pass_on(calls.SIGNAL_WITH_START, request, request.namespace, request.workflow_id)

    async def _update_with_start(self, request: api.ExecuteMultiOperationRequest) -> api.ExecuteMultiOperationResponse:
        if [each.WhichOneof("operation") for each in request.operations] != ["start_workflow", "update_workflow"]:
            raise InvalidArgument("The operations must be a start followed by an update.")
        start = request.operations[0].start_workflow
        start.namespace = request.namespace
        await self._definitions.resolve(start)
        return await self._pass_on(calls.UPDATE_WITH_START, request, request.namespace, start.workflow_id)

    async def _delete(self, request: api.DeleteWorkflowExecutionRequest) -> api.DeleteWorkflowExecutionResponse:
        namespace, workflow_id = request.namespace, request.workflow_execution.workflow_id
        try:
            response = await self._pass_on(calls.DELETE, request, namespace, workflow_id)
        except NotFound:
            # A tombstone outlives its run.
            await self._tombstones.clear(namespace, workflow_id)
            raise
        await self._tombstones.clear(namespace, workflow_id)
        return response

    async def _purge(self, request: PurgeRequest) -> PurgeResponse:
        """The dry run counts, and finds any open run, before anything is removed."""
        namespace, workflow_id = request.namespace, request.workflow_id
        found = await self._pass_on(admin.PURGE, convert(request, PurgeRequest, dry_run=True), namespace, workflow_id)
        if not request.dry_run:
            await self._pass_on(admin.PURGE, request, namespace, workflow_id)
            await self._tombstones.clear(namespace, workflow_id)
        return found

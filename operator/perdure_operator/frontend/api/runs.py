"""Calls that Frontend forwards to the History host that owns the workflow."""

import functools
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any

from google.protobuf.message import Message
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_operator.frontend.api.definitions import DefinitionRegistry
from perdure_operator.frontend.api.tombstones import Tombstones
from perdure_operator.frontend.envelopes import enveloped
from perdure_protocol import calls
from perdure_protocol.calls import activities, admin, nexus
from perdure_protocol.conversions import convert, read_token
from perdure_protocol.endpoint import Call, Handlers, Request, Response, Routes, routed_calls
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.proto.repair_pb2 import PurgeRequest, PurgeResponse, RerunRequest, RerunResponse
from perdure_protocol.proto.roles_pb2 import TaskToken
from perdure_protocol.standalone import check_not_standalone
from perdure_protocol.util.promise import attempt, until_loaded
from perdure_protocol.validation import check_name

# Each is forwarded as the call that it maps to, with a task token made from the activity's id.
_BY_ACTIVITY_ID: dict[Call[Any, Any], Call[Any, Any]] = {
    calls.HEARTBEAT_BY_ID: calls.HEARTBEAT,
    calls.COMPLETE_ACTIVITY_BY_ID: calls.COMPLETE_ACTIVITY,
    calls.FAIL_ACTIVITY_BY_ID: calls.FAIL_ACTIVITY,
    calls.CONFIRM_ACTIVITY_CANCELED_BY_ID: calls.CONFIRM_ACTIVITY_CANCELED,
}
# These give a new workflow the id by which they are routed.
_FOR_WORKFLOWS_ONLY = (admin.RERUN, admin.IMPORT_RUN)


class RunCalls:
    def __init__(
        self,
        routes: Routes,
        namespaces: NamespaceRegistry,
        definitions: DefinitionRegistry,
        tombstones: Tombstones,
        is_apart: bool,
    ) -> None:
        self._is_apart = is_apart
        self._routes = routes
        self._namespaces = namespaces
        self._definitions = definitions
        self._tombstones = tombstones

    def register(self, handlers: Handlers) -> None:
        for call in routed_calls(calls, admin, nexus, activities):
            if call.route == "task_token":
                self._add_workers_call(handlers, call, self._by_task_token)
            else:
                handlers.add(call, functools.partial(self._by_workflow_id, call))
        self._add_workers_call(handlers, calls.COMPLETE_AND_CONTINUE, self._complete_and_continue)
        for outer, inner in _BY_ACTIVITY_ID.items():
            handlers.add(outer, functools.partial(self._by_activity_id, outer, inner))
        # These do more than forward.
        handlers.add(calls.START, functools.partial(self._start, calls.START))
        handlers.add(calls.EXECUTE, functools.partial(self._start, calls.EXECUTE))
        handlers.add(calls.SIGNAL_WITH_START, self._signal_with_start)
        handlers.add(calls.UPDATE_WITH_START, self._update_with_start)
        handlers.add(calls.DELETE, self._delete)
        handlers.add(admin.PURGE, self._purge)
        handlers.add(admin.RERUN, self._rerun)

    def _add_workers_call(
        self, handlers: Handlers, call: Call[Any, Any], forward: Callable[..., Awaitable[Any]]
    ) -> None:
        forwarded = enveloped(call) if self._is_apart else call
        handlers.add(forwarded, functools.partial(forward, forwarded))

    def _forward(
        self, call: Call[Request, Response], request: Request, namespace: str, workflow_id: str
    ) -> Awaitable[Response]:
        check_name("workflow_id", workflow_id)
        self._namespaces.require(namespace)
        return self._routes.history(namespace, workflow_id).call(call, request)

    def _by_workflow_id(self, call: Call[Any, Response], request: Any) -> Awaitable[Response]:
        workflow_id = attrgetter(call.route)(request)
        if call in _FOR_WORKFLOWS_ONLY:
            check_not_standalone(workflow_id)
        return self._forward(call, request, request.namespace, workflow_id)

    def _rerun(self, request: RerunRequest) -> Awaitable[RerunResponse]:
        check_not_standalone(request.workflow_id)
        return self._by_workflow_id(admin.RERUN, request)

    def _by_task_token(self, call: Call[Any, Response], request: Any) -> Awaitable[Response]:
        return self._to_task_owner(call, request, request)

    def _to_task_owner(self, call: Call[Request, Response], request: Request, completion: Any) -> Awaitable[Response]:
        token = read_token(completion.task_token)
        namespace = token.namespace
        if completion.namespace not in ("", token.worker_namespace or namespace):
            raise InvalidArgument("The task token is from another namespace.")
        return self._forward(call, request, namespace, token.workflow_id)

    async def _by_activity_id(self, outer: Call[Any, Response], inner: Call[Any, Message], request: Any) -> Response:
        check_name("activity_id", request.activity_id)
        workflow_id = activities.workflow_id_of(request)
        token = convert(request, TaskToken, workflow_id=workflow_id).SerializeToString()
        response = await attempt(
            self._forward,
            inner,
            convert(request, inner.request, task_token=token),
            request.namespace,
            workflow_id,
        )
        return convert(response, outer.response)

    def _complete_and_continue(self, call: Call[Any, Response], request: Any) -> Awaitable[Response]:
        completion = request.activity if request.HasField("activity") else request.workflow_task
        return self._to_task_owner(call, request, completion)

    def _start(self, call: Call[Any, Response], request: api.StartWorkflowExecutionRequest) -> Awaitable[Response]:
        self._definitions.resolve(request)
        return self._forward(call, request, request.namespace, request.workflow_id)

    async def _signal_with_start(
        self, request: api.SignalWithStartWorkflowExecutionRequest
    ) -> api.SignalWithStartWorkflowExecutionResponse:
        start = convert(request, api.StartWorkflowExecutionRequest)
        await until_loaded(self._definitions.resolve, start)
        for field, value in convert(start, type(request)).ListFields():
            if field.message_type and not field.is_repeated:
                getattr(request, field.name).CopyFrom(value)
        return await attempt(self._by_workflow_id, calls.SIGNAL_WITH_START, request)

    async def _update_with_start(self, request: api.ExecuteMultiOperationRequest) -> api.ExecuteMultiOperationResponse:
        if [each.WhichOneof("operation") for each in request.operations] != ["start_workflow", "update_workflow"]:
            raise InvalidArgument("The operations must be a start followed by an update.")
        start = request.operations[0].start_workflow
        start.namespace = request.namespace
        await until_loaded(self._definitions.resolve, start)
        return await attempt(self._forward, calls.UPDATE_WITH_START, request, request.namespace, start.workflow_id)

    async def _delete(self, request: api.DeleteWorkflowExecutionRequest) -> api.DeleteWorkflowExecutionResponse:
        namespace, workflow_id = request.namespace, request.workflow_execution.workflow_id
        try:
            await attempt(self._by_workflow_id, calls.DELETE, request)
        except NotFound:
            # A tombstone outlives its run.
            await self._tombstones.clear(namespace, workflow_id)
            raise
        await self._tombstones.clear(namespace, workflow_id)
        return api.DeleteWorkflowExecutionResponse()

    async def _purge(self, request: PurgeRequest) -> PurgeResponse:
        """The dry run counts, and finds any open run, before anything is removed."""
        found: PurgeResponse = await attempt(
            self._by_workflow_id, admin.PURGE, convert(request, PurgeRequest, dry_run=True)
        )
        if not request.dry_run:
            await attempt(self._by_workflow_id, admin.PURGE, request)
            await self._tombstones.clear(request.namespace, request.workflow_id)
        return found

"""Keeps the workflow types that a policy reserves for some ServiceAccounts from all other clients."""

import contextlib
import dataclasses
import json
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any

from temporalio.api.enums.v1 import WorkflowIdConflictPolicy as Conflict
from temporalio.api.enums.v1 import WorkflowIdReusePolicy as Reuse
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.policies import PolicyRegistry
from perdure_operator.frontend.visibility.filters import Filter
from perdure_protocol import calls
from perdure_protocol.calls import schedules
from perdure_protocol.conversions import parse_token
from perdure_protocol.endpoint import Call, Caller, Endpoint, caller
from perdure_protocol.errors import NotFound, PermissionDenied
from perdure_protocol.names import DEFINITION_HEADER
from perdure_protocol.policy_rules import PolicyRules, as_glob
from perdure_protocol.proto.records_pb2 import HistoryCursor
from perdure_protocol.proto.worker_pb2 import WatchRunRequest

# For each call on one run: the field that has its ids, if not the request itself, and what the call amounts to.
RUN_OPERATIONS = {
    "SignalWorkflowExecution": ("workflow_execution", "signal"),
    "RequestCancelWorkflowExecution": ("workflow_execution", "cancel"),
    "TerminateWorkflowExecution": ("workflow_execution", "terminate"),
    "DeleteWorkflowExecution": ("workflow_execution", "terminate"),
    "ResetWorkflowExecution": ("workflow_execution", "terminate start"),
    "UpdateWorkflowExecution": ("workflow_execution", "update"),
    "UpdateWorkflowExecutionOptions": ("workflow_execution", "update"),
    "PollWorkflowExecutionUpdate": ("update_ref.workflow_execution", "update"),
    "PauseWorkflowExecution": ("", "update"),
    "UnpauseWorkflowExecution": ("", "update"),
    "QueryWorkflow": ("execution", "query"),
    "DescribeWorkflowExecution": ("execution", "read"),
    "GetWorkflowExecutionHistory": ("execution", "read"),
    "GetWorkflowExecutionHistoryReverse": ("execution", "read"),
    "WatchRun": ("", "read"),
    "Verify": ("", "read"),
    "Rerun": ("", "read start"),
    "Purge": ("", "terminate"),
}

# A batch may meet any type, so its caller must be allowed these for all.
_BATCH_OPERATIONS = {
    "signal_operation": "signal",
    "cancellation_operation": "cancel",
    "reset_operation": "terminate start",
}


def account_of(who: Caller) -> str:
    return who.name.removeprefix("system:serviceaccount:").replace(":", "/", 1)


def only_readable(policies: PolicyRegistry, namespace: str, wanted: Filter) -> Filter:
    """For lists and counts, which leave out the runs that the caller may not read."""
    rules, who = policies.rules(namespace), caller.get()
    if not (rules.has_type_acl and who and who.name):
        return wanted
    among = "EXISTS (SELECT 1 FROM json_each(?) AS pattern WHERE WorkflowType GLOB pattern.value)"
    patterns = (rules.reserved_types, rules.allowed_types(account_of(who), "read"))
    return dataclasses.replace(
        wanted,
        condition=f"({wanted.condition}) AND (NOT {among} OR {among})",
        parameters=[*wanted.parameters, *(json.dumps(list(map(as_glob, each))) for each in patterns)],
    )


class WorkflowTypeAuthorizer:
    """Serves one call."""

    def __init__(self, frontend: Endpoint, namespace: str, rules: PolicyRules, who: Caller) -> None:
        self._frontend = frontend
        self._namespace = namespace
        self._rules = rules
        self._who = who
        self._account = account_of(who)

    async def call(self, call: Call[Any, Any], request: Any) -> Any:
        if call.name in RUN_OPERATIONS:
            return await self._on_a_run(call, request)
        if check := CHECKS.get(call.name):
            await check(self, request)
        response = await self._frontend.call(call, request)
        if isinstance(response, api.ListSchedulesResponse):
            shown = [each for each in response.schedules if self._admits("read", each.info.workflow_type.name)]
            return api.ListSchedulesResponse(schedules=shown, next_page_token=response.next_page_token)
        return response

    async def _on_a_run(self, call: Call[Any, Any], request: Any) -> Any:
        path, operations = RUN_OPERATIONS[call.name]
        if self._admits_for_all(operations):
            return await self._frontend.call(call, request)
        target = attrgetter(path)(request) if path else request
        if call.name == "Purge" and (request.recursive or not request.run_id):
            raise self._denied("purge more than one named run at a time")
        if getattr(request, "next_page_token", b""):
            target.run_id = parse_token(HistoryCursor, request.next_page_token, "page token").run_id
        if getattr(request, "first_execution_run_id", "") or call is calls.RESET:
            # These reach the current run, whichever they name.
            await self._require_of_current(operations, target.workflow_id)
        named, tried = target.run_id, None
        while True:
            info = await self._look_up(target.workflow_id, named)
            self._require(operations, info.type.name)
            # The run that was checked is the one that is reached, even if another takes the id meanwhile.
            target.run_id = info.execution.run_id
            try:
                return await self._frontend.call(call, request)
            except NotFound:
                if named or tried == target.run_id:
                    raise
                tried = target.run_id

    async def _start(self, request: Any, also: str = "") -> None:
        self._require_start(request, also)
        conflict = request.workflow_id_conflict_policy
        if (
            conflict == Conflict.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING
            or request.workflow_id_reuse_policy == Reuse.WORKFLOW_ID_REUSE_POLICY_TERMINATE_IF_RUNNING
        ):
            await self._require_of_current("terminate", request.workflow_id)
        elif also or conflict == Conflict.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING:
            await self._require_of_current(also or "start", request.workflow_id)

    async def _signal_with_start(self, request: api.SignalWithStartWorkflowExecutionRequest) -> None:
        await self._start(request, "signal")

    async def _update_with_start(self, request: api.ExecuteMultiOperationRequest) -> None:
        for operation in request.operations[:1]:
            await self._start(operation.start_workflow, "update")

    async def _create_schedule(self, request: api.CreateScheduleRequest | api.UpdateScheduleRequest) -> None:
        self._require_start(request.schedule.action.start_workflow)

    async def _update_schedule(self, request: api.UpdateScheduleRequest) -> None:
        await self._create_schedule(request)
        await self._use_schedule(request)

    async def _use_schedule(self, request: Any, operation: str = "start") -> None:
        asked = api.DescribeScheduleRequest(namespace=self._namespace, schedule_id=request.schedule_id)
        found = await self._frontend.call(schedules.DESCRIBE_SCHEDULE, asked)
        self._require(operation, found.schedule.action.start_workflow.workflow_type.name)

    async def _read_schedule(self, request: Any) -> None:
        await self._use_schedule(request, "read")

    async def _start_batch(self, request: api.StartBatchOperationRequest) -> None:
        if not self._admits_for_all(_BATCH_OPERATIONS.get(request.WhichOneof("operation") or "", "terminate")):
            raise self._denied("start this batch, which could reach any workflow")

    async def _see_batches(self, request: Any) -> None:
        if not self._admits_for_all("read"):
            raise self._denied("see batches, which could name any workflow")

    def _require_start(self, start: Any, also: str = "") -> None:
        self._require(f"start {also}", start.workflow_type.name)
        if DEFINITION_HEADER in start.header.fields and not self._admits_for_all("start signal"):
            raise self._denied("start steps of its own, which could reach any workflow")

    async def _require_of_current(self, operations: str, workflow_id: str) -> None:
        with contextlib.suppress(NotFound):
            info = await self._look_up(workflow_id, "")
            if not info.HasField("close_time"):
                self._require(operations, info.type.name)

    async def _look_up(self, workflow_id: str, run_id: str) -> WorkflowExecutionInfo:
        request = WatchRunRequest(namespace=self._namespace, workflow_id=workflow_id, run_id=run_id)
        return (await self._frontend.call(calls.WATCH_RUN, request)).description.workflow_execution_info

    def _require(self, operations: str, workflow_type: str) -> None:
        if not self._admits(operations, workflow_type):
            raise self._denied(f"{' and '.join(operations.split())} this workflow")

    def _admits(self, operations: str, workflow_type: str) -> bool:
        admits = self._rules.allows_service_account
        return all(admits(self._account, operation, workflow_type) for operation in operations.split())

    def _admits_for_all(self, operations: str) -> bool:
        # A pattern that matches another's text matches all that the other does.
        return all(self._admits(operations, pattern) for pattern in self._rules.reserved_types)

    def _denied(self, action: str) -> PermissionDenied:
        return PermissionDenied(f"The policies of namespace {self._namespace} do not let {self._who.name} {action}.")


CHECKS: dict[str, Callable[[WorkflowTypeAuthorizer, Any], Awaitable[None]]] = {
    "StartWorkflowExecution": WorkflowTypeAuthorizer._start,
    "SignalWithStartWorkflowExecution": WorkflowTypeAuthorizer._signal_with_start,
    "ExecuteMultiOperation": WorkflowTypeAuthorizer._update_with_start,
    "CreateSchedule": WorkflowTypeAuthorizer._create_schedule,
    "UpdateSchedule": WorkflowTypeAuthorizer._update_schedule,
    "PatchSchedule": WorkflowTypeAuthorizer._use_schedule,
    "DeleteSchedule": WorkflowTypeAuthorizer._use_schedule,
    "DescribeSchedule": WorkflowTypeAuthorizer._read_schedule,
    "ListScheduleMatchingTimes": WorkflowTypeAuthorizer._read_schedule,
    "StartBatchOperation": WorkflowTypeAuthorizer._start_batch,
    "StopBatchOperation": WorkflowTypeAuthorizer._see_batches,
    "DescribeBatchOperation": WorkflowTypeAuthorizer._see_batches,
    "ListBatchOperations": WorkflowTypeAuthorizer._see_batches,
}

"""Stores the large values of a request, in place, so that sending it again stores nothing more."""

import copy
from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payloads

from perdure.large_values.holds import Holder
from perdure.large_values.references import values_in
from perdure.large_values.store import ValueStore
from perdure.replay.executor import Executor
from perdure.replay.instance import PendingActivity
from perdure_protocol import calls
from perdure_protocol.calls import activities, admin, batches, schedules
from perdure_protocol.conversions import parse_token
from perdure_protocol.endpoint import Call
from perdure_protocol.large_values import namespace_in, receiving_namespace
from perdure_protocol.limits import MIB, PAYLOAD_BYTES
from perdure_protocol.proto.roles_pb2 import TaskToken
from perdure_protocol.standalone import ACTIVITY

# A schedule's whole action may have 1 MiB.
_SCHEDULE_THRESHOLD = MIB // 2

# The calls of a client that carry values, and who will name those. No run names a query's, and a batch's are unknown.
_HOLDERS: dict[Call[Any, Any], Callable[[Any], Holder | None]] = {
    calls.START: lambda request: Holder("workflow", request.workflow_id),
    calls.EXECUTE: lambda request: Holder("workflow", request.workflow_id),
    calls.SIGNAL_WITH_START: lambda request: Holder("workflow", request.workflow_id),
    calls.SIGNAL: lambda request: Holder("workflow", request.workflow_execution.workflow_id),
    calls.UPDATE: lambda request: Holder("workflow", request.workflow_execution.workflow_id),
    admin.RERUN: lambda request: Holder("workflow", request.new_workflow_id),
    activities.START: lambda request: Holder("workflow", ACTIVITY.workflow_id(request.activity_id)),
    schedules.CREATE_SCHEDULE: lambda request: Holder("schedule", request.schedule_id),
    schedules.UPDATE_SCHEDULE: lambda request: Holder("schedule", request.schedule_id),
    calls.QUERY: lambda request: None,
    batches.START_BATCH: lambda request: None,
}


async def store_request(values: ValueStore, call: Call[Any, Any], request: Any) -> None:
    if call is calls.COMPLETE_ACTIVITY:
        token = parse_token(TaskToken, request.task_token, "task token")
        # The run of another namespace could not read it.
        if token.namespace == values.namespace:
            await store_all(values, request, Holder.of_task(token))
    elif call is activities.START and namespace_in(request.header) not in ("", values.namespace):
        return
    elif call in _HOLDERS:
        await store_all(values, request, _HOLDERS[call](request))


async def store_completion(values: ValueStore, executor: Executor, result: Payloads) -> None:
    """Stores what a workflow task will send, and the result of the activity that goes with it on the fast path."""
    run = executor.run
    holder = Holder("run", run.workflow_id, run.run_id)
    await store_all(values, result, holder)
    for message in executor.updates.messages:
        await store_all(values, message, holder)
    for pending in executor.pending:
        if receiving_namespace(pending.command, run.started.parent_workflow_namespace) not in ("", values.namespace):
            continue
        # The page and the command line read a Job's name from the input of a built-in activity.
        is_built_in = isinstance(pending, PendingActivity) and pending.target.name.startswith("perdure.")
        if await store_all(values, pending.command, holder, PAYLOAD_BYTES if is_built_in else 0):
            # A message keeps the memory of what it has held, and its copy does not.
            pending.command = copy.deepcopy(pending.command)
            if isinstance(pending, PendingActivity):
                pending.attributes = pending.command.schedule_activity_task_command_attributes


async def store_all(values: ValueStore, message: Message, holder: Holder | None, threshold: int = 0) -> bool:
    """Returns whether it stored anything."""
    threshold = threshold or values.storage.threshold
    if holder and holder.kind == "schedule":
        threshold = min(threshold, _SCHEDULE_THRESHOLD)
    stored = [await values.store(payloads, holder, threshold) for payloads in values_in(message)]
    return any(stored)

"""ActivityControl: pauses, resumes and resets pending activities, and changes their options."""

import contextlib
from typing import Any, TypedDict, Unpack

from temporalio.api.activity.v1 import ActivityOptions
from temporalio.api.workflowservice import v1 as api

from perdure.client.connection import NamespaceConnection
from perdure.options import RetryPolicy, Seconds, refuse_unknown, set_durations, set_retry
from perdure_protocol import calls
from perdure_protocol.calls import activities
from perdure_protocol.endpoint import Call
from perdure_protocol.errors import NotFound


class ActivityChanges(TypedDict, total=False):
    """As the options of an activity. None removes a timeout."""

    task_queue: str
    timeout: Seconds
    total_timeout: Seconds | None
    queue_timeout: Seconds | None
    heartbeat_timeout: Seconds | None
    priority: int
    retry: RetryPolicy
    # Changes only this part of the retry policy.
    max_attempts: int


_PATHS = {
    "task_queue": "task_queue.name",
    "timeout": "start_to_close_timeout",
    "total_timeout": "schedule_to_close_timeout",
    "queue_timeout": "schedule_to_start_timeout",
    "heartbeat_timeout": "heartbeat_timeout",
    "priority": "priority.priority_key",
    "retry": "retry_policy",
    "max_attempts": "retry_policy.maximum_attempts",
}


class ActivityControl:
    """Acts on a run's pending activities that have a name or an id. Each method raises NotFound if there are none."""

    def __init__(self, connection: NamespaceConnection, workflow_id: str, run_id: str, name_or_id: str) -> None:
        self._connection = connection
        self._workflow_id = workflow_id
        self._run_id = run_id
        self._name_or_id = name_or_id

    async def pause(self, reason: str = "") -> None:
        """Stops its retries until it is resumed or reset. A running attempt is interrupted if it heartbeats."""
        await self._call_for_each(activities.PAUSE, reason=reason)

    async def resume(self) -> None:
        """Its next attempt starts at once."""
        await self._call_for_each(activities.UNPAUSE)

    async def reset(self, *, keep_paused: bool = False, clear_heartbeat: bool = False) -> None:
        """Tries it again now, as its first attempt. A running attempt is interrupted."""
        await self._call_for_each(activities.RESET, keep_paused=keep_paused, reset_heartbeat=clear_heartbeat)

    async def update(self, **changes: Unpack[ActivityChanges]) -> None:
        """Changes only the options that are given."""
        refuse_unknown(changes, ActivityChanges.__optional_keys__)
        mask = {"paths": [_PATHS[name] for name in changes]}
        await self._call_for_each(activities.UPDATE, activity_options=_as_options(changes), update_mask=mask)

    async def restore_options(self) -> None:
        """Undoes every `update`."""
        await self._call_for_each(activities.UPDATE, restore_original=True)

    async def _call_for_each(self, call: Call[Any, Any], **fields: Any) -> None:
        connection = self._connection
        run_id, activity_ids = await self._find()
        fields |= {"namespace": connection.namespace, "workflow_id": self._workflow_id, "run_id": run_id}
        for id in activity_ids:
            request = call.request(
                activity_id=id, identity=connection.identity, request_id=connection.new_id(), **fields
            )
            # It has ended since it was found, perhaps because of an earlier copy of this request.
            with contextlib.suppress(NotFound):
                await connection.call(call, request)

    async def _find(self) -> tuple[str, list[str]]:
        """The run's id, and the ids of the activities."""
        request = api.DescribeWorkflowExecutionRequest(namespace=self._connection.namespace)
        request.execution.workflow_id, request.execution.run_id = self._workflow_id, self._run_id
        run = await self._connection.call(calls.DESCRIBE, request)
        pending = {each.activity_id: each.activity_type.name for each in run.pending_activities}
        wanted = self._name_or_id
        ids = [wanted] if wanted in pending else [id for id, name in pending.items() if name == wanted]
        if not ids:
            names = ", ".join(sorted(set(pending.values()))[:20]) or "none"
            raise NotFound(f"The workflow {self._workflow_id} has no pending activity {wanted}. It has: {names}.")
        return run.workflow_execution_info.execution.run_id, ids


def _as_options(changes: ActivityChanges) -> ActivityOptions:
    options = ActivityOptions()
    options.task_queue.name = changes.get("task_queue", "")
    options.priority.priority_key = changes.get("priority", 0)
    set_durations(
        options,
        start_to_close_timeout=changes.get("timeout"),
        schedule_to_close_timeout=changes.get("total_timeout"),
        schedule_to_start_timeout=changes.get("queue_timeout"),
        heartbeat_timeout=changes.get("heartbeat_timeout"),
    )
    set_retry(options, changes.get("retry"))
    if "max_attempts" in changes:
        options.retry_policy.maximum_attempts = changes["max_attempts"]
    return options

"""The calls that pause, unpause and reset pending activities, and change their options.

Temporal has two forms of each. The older picks a workflow's activities by id or by type. The newer names one activity,
which may be standalone, and has a request id.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from temporalio.api.activity.v1 import ActivityOptions

from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import activity_control
from perdure_controller.machine.state import ActivityState, Run
from perdure_protocol.calls import activities as calls
from perdure_protocol.conversions import convert, duration_ns
from perdure_protocol.endpoint import Call
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.validation import check_fields

# Takes the request, and the activities that it picks.
Change = Callable[[Any, Run, list[ActivityState]], None]


def _pause(request: Any, run: Run, picked: list[ActivityState]) -> None:
    for activity in picked:
        activity_control.pause(run, activity, request.identity, request.reason)


def _unpause(request: Any, run: Run, picked: list[ActivityState]) -> None:
    attempts, heartbeat = getattr(request, "reset_attempts", False), getattr(request, "reset_heartbeat", False)
    for activity in picked:
        if activity.progress.paused_at:
            activity_control.reset(run, activity, 0, attempts=attempts, heartbeat=heartbeat)
            activity_control.unpause(run, activity, duration_ns(request.jitter))


def _reset(request: Any, run: Run, picked: list[ActivityState]) -> None:
    jitter = duration_ns(request.jitter)
    for activity in picked:
        if request.restore_original_options:
            activity_control.set_options(run, activity, activity_control.original_options(activity))
        if not request.keep_paused:
            activity_control.unpause(run, activity, jitter)
        activity_control.reset(run, activity, jitter, attempts=True, heartbeat=request.reset_heartbeat)


def _update(request: Any, run: Run, picked: list[ActivityState]) -> None:
    if request.restore_original and request.update_mask.paths:
        raise InvalidArgument("Give an update_mask or restore_original, not both.")
    if request.restore_original:
        checked = [activity_control.original_options(activity) for activity in picked]
    else:
        mask = activity_control.checked_mask(request.update_mask.paths)
        checked = [activity_control.merged_options(run, each, request.activity_options, mask) for each in picked]
    for activity, options in zip(picked, checked, strict=True):
        activity_control.set_options(run, activity, options)


async def _serve(call: Call[Any, Any], change: Change, context: HandlerContext, request: Any) -> Any:
    check_fields(request)
    request_id = getattr(request, "request_id", "")

    def apply(run: Run) -> Any:
        picked = _picked_by(request, run)
        fresh = [activity for activity in picked if not activity_control.is_repeat(activity, request_id)]
        change(request, run, fresh)
        for activity in fresh:
            activity_control.remember_request(run, activity, request_id)
        if change is _update:
            return call.response(activity_options=convert(picked[-1].options, ActivityOptions))
        return call.response()

    if call.route:
        workflow_id, run_id = request.execution.workflow_id, request.execution.run_id
    else:
        workflow_id, run_id = calls.workflow_id_of(request), request.run_id
    return await context.runs.update(request.namespace, workflow_id, run_id, apply)


def _picked_by(request: Any, run: Run) -> list[ActivityState]:
    run.check_open()
    field = "activity_id" if hasattr(request, "activity_id") else request.WhichOneof("activity")
    wanted = getattr(request, field) if field else None
    if not wanted:
        raise InvalidArgument("Name the activity, by its id or its type.")
    picked = list(run.activities.values())
    if field == "type":
        picked = [each for each in picked if each.options.activity_type.name == wanted]
    elif field in ("id", "activity_id"):
        picked = [each for each in picked if each.scheduled.activity_id == wanted]
    if not picked:
        which = "" if wanted is True else f" with the {field} {wanted}"
        raise NotFound(f"Workflow {run.workflow_id} has no pending activity{which}.")
    return picked


_CHANGES: dict[Call[Any, Any], Change] = {
    calls.PAUSE: _pause,
    calls.PAUSE_IN_WORKFLOW: _pause,
    calls.UNPAUSE: _unpause,
    calls.UNPAUSE_IN_WORKFLOW: _unpause,
    calls.RESET: _reset,
    calls.RESET_IN_WORKFLOW: _reset,
    calls.UPDATE: _update,
    calls.UPDATE_IN_WORKFLOW: _update,
}
HANDLERS: dict[Call[Any, Any], Callable[[HandlerContext, Any], Awaitable[Any]]] = {
    call: partial(_serve, call, change) for call, change in _CHANGES.items()
}

"""Activity task calls: Matching starts a task, and its worker heartbeats, completes, fails or cancels it."""

# Otherwise each call would evaluate the annotations of its nested functions.
from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payloads
from temporalio.api.failure.v1 import Failure, ServerFailureInfo
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import activities, history_limits, sessions, standalone_activities, transfer
from perdure_controller.machine.state import ActivityState, Run
from perdure_protocol.conversions import read_token
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.large_values import STAYS_IN_NAMESPACE, is_reference
from perdure_protocol.names import session_of
from perdure_protocol.proto import worker_pb2 as worker
from perdure_protocol.proto.roles_pb2 import StartTaskRequest, TaskToken
from perdure_protocol.util.promise import Promise
from perdure_protocol.validation import check_name, check_size, trim_causes

# A held-back run still accepts heartbeat details this small: snapshots replace their records, so they do not add up.
_MAX_HELD_BACK_DETAILS_BYTES = 1024

Result = TypeVar("Result")
ActivityReport = (
    api.RecordActivityTaskHeartbeatRequest
    | api.RespondActivityTaskCompletedRequest
    | api.RespondActivityTaskFailedRequest
    | api.RespondActivityTaskCanceledRequest
)


def start(context: HandlerContext, request: StartTaskRequest) -> Promise[api.PollActivityTaskQueueResponse]:
    offer, partition = request.task, request.partition

    def begin(run: Run) -> api.PollActivityTaskQueueResponse:
        activity = run.activities.get(offer.scheduled_event_id)
        if activity is None or activity.progress.attempt != offer.attempt or not activities.is_waiting(run, activity):
            raise NotFound("Activity task not found.")
        if activity.progress.control and activity.resolved_options.task_queue != partition.task_queue:
            raise NotFound("The activity has moved to another task queue.")
        if not context.version_router.queue_matches(run, transfer.QueueKey.of(partition), request.deployment_options):
            run.effects.activities[offer.scheduled_event_id] = activity
            raise NotFound("The task has moved to another deployment version.")
        if not check_allowed(context, run, activity):
            raise NotFound("The activity is no longer allowed.")
        activities.start(run, activity, request.identity, request.worker_instance_key)
        response = api.PollActivityTaskQueueResponse()
        transfer.activity_task(run, activity, response)
        if run.is_standalone:
            standalone_activities.detach_task(run, response)
        return response

    return context.runs.update(offer.namespace or partition.namespace, offer.workflow_id, offer.run_id, begin)


def check_allowed(context: HandlerContext, run: Run, activity: ActivityState) -> bool:
    """Fails an activity that its target namespace does not allow. Checked at every attempt, since policies change."""
    allowed = context.allows_cross_namespace(
        run.namespace, activity.namespace, "activity", activity.options.activity_type.name
    )
    if not allowed and activity.progress.scheduled_event_id in run.activities:
        activities.deny(run, activity)
    return allowed


def heartbeat(
    context: HandlerContext, request: api.RecordActivityTaskHeartbeatRequest
) -> Promise[api.RecordActivityTaskHeartbeatResponse]:
    def record(run: Run, activity: ActivityState) -> api.RecordActivityTaskHeartbeatResponse:
        progress = activity.progress
        response = api.RecordActivityTaskHeartbeatResponse(
            cancel_requested=bool(progress.cancel_requested_event_id),
            activity_paused=bool(progress.paused_at),
            activity_reset=progress.control is not None and progress.control.reset,
        )
        if run.held_back and request.details.ByteSize() > _MAX_HELD_BACK_DETAILS_BYTES:
            if response.cancel_requested or response.activity_paused or response.activity_reset:
                return response
            # The details are refused, but the attempt is alive, and must not time out when the run resumes.
            progress.heartbeat_at = run.now
            run.check_not_held_back()
        activities.heartbeat(run, activity, request.details)
        return response

    # None means that oversized details have failed the activity, so its worker must stop too.
    return _apply_report(context, request, request.details, record).then(
        lambda response: response or api.RecordActivityTaskHeartbeatResponse(cancel_requested=True)
    )


def complete(
    context: HandlerContext, request: api.RespondActivityTaskCompletedRequest
) -> Promise[api.RespondActivityTaskCompletedResponse]:
    def record(run: Run, activity: ActivityState) -> None:
        activities.complete(run, activity, request.result, request.identity)

    applied = _apply_report(context, request, request.result, record, allow_unstarted=True)
    return applied.then(lambda _: api.RespondActivityTaskCompletedResponse())


async def fail(
    context: HandlerContext, request: api.RespondActivityTaskFailedRequest
) -> api.RespondActivityTaskFailedResponse:
    def record(run: Run, activity: ActivityState) -> None:
        if request.HasField("last_heartbeat_details"):
            activities.heartbeat(run, activity, request.last_heartbeat_details)
        activities.fail(run, activity, request.failure, request.identity)

    trim_causes(request.failure)
    await _apply_report(context, request, request, record)
    return api.RespondActivityTaskFailedResponse()


async def confirm_canceled(
    context: HandlerContext, request: api.RespondActivityTaskCanceledRequest
) -> api.RespondActivityTaskCanceledResponse:
    def record(run: Run, activity: ActivityState) -> None:
        activities.confirm_canceled(run, activity, request.details, request.identity)

    await _apply_report(context, request, request.details, record)
    return api.RespondActivityTaskCanceledResponse()


async def reclaim(context: HandlerContext, request: worker.ReclaimTaskRequest) -> worker.ReclaimTaskResponse:
    check_name("session", request.session, required=False)
    token, session = read_token(request.task_token), session_of(request.session)
    await context.runs.update(
        token.namespace, token.workflow_id, token.run_id, lambda run: sessions.reclaim(run, token, session)
    )
    return worker.ReclaimTaskResponse()


async def release(context: HandlerContext, request: worker.ReleaseTaskRequest) -> worker.ReleaseTaskResponse:
    token = read_token(request.task_token)
    await context.runs.update(
        token.namespace, token.workflow_id, token.run_id, lambda run: sessions.release(run, token)
    )
    return worker.ReleaseTaskResponse()


def _apply_report(
    context: HandlerContext,
    request: ActivityReport,
    payload: Message,
    transition: Callable[[Run, ActivityState], Result],
    *,
    allow_unstarted: bool = False,
) -> Promise[Result | None]:
    token = check_report(request)

    def apply(run: Run) -> Result | None:
        activity = activities.from_token(run, token, allow_unstarted=allow_unstarted)
        return transition(run, activity) if accept_payload(run, activity, request, payload) else None

    return context.runs.update(token.namespace, token.workflow_id, token.run_id, apply)


def check_report(request: ActivityReport) -> TaskToken:
    check_name("identity", request.identity, required=False)
    return read_token(request.task_token)


def accept_payload(run: Run, activity: ActivityState, request: ActivityReport, payload: Message) -> bool:
    """A payload past the size limit fails the activity with no retry, since another attempt would send it again."""
    try:
        size = check_size("What the activity sent", payload)
        if activity.namespace != run.namespace and isinstance(payload, Payloads) and is_reference(payload):
            raise InvalidArgument(STAYS_IN_NAMESPACE)
    except InvalidArgument as error:
        failure = Failure(message=error.message, server_failure_info=ServerFailureInfo(non_retryable=True))
        activities.fail(run, activity, failure, request.identity)
        return False
    if type(request) is api.RecordActivityTaskHeartbeatRequest:
        history_limits.check_heartbeat(run, activity, size)
    else:
        history_limits.check_result(run, size)
        history_limits.count_event(run, size)
    return True

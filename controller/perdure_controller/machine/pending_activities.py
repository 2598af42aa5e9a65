"""How a pending activity is shown: in its run's description, and in its run's summary."""

from collections.abc import Iterable

from temporalio.api.activity.v1 import ActivityOptions
from temporalio.api.common.v1 import Payloads
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.failure.v1 import Failure
from temporalio.api.workflow.v1 import PendingActivityInfo

from perdure_controller.machine.record_format import ActivityProgress
from perdure_controller.machine.state import ActivityState
from perdure_protocol.conversions import convert, duration, duration_ns, optional_timestamp, timestamp

_MAX_LISTED_TYPES = 20


def describe(activity: ActivityState) -> PendingActivityInfo:
    options, progress = activity.options, activity.progress
    limit = duration_ns(options.schedule_to_close_timeout)
    details, failure = progress.heartbeat_details, progress.last_failure
    awaits_retry = progress.backing_off and progress.failed_at
    described = PendingActivityInfo(
        activity_id=activity.scheduled.activity_id,
        activity_type=options.activity_type,
        priority=options.priority,
        state=PendingActivityState.Value(f"PENDING_ACTIVITY_STATE_{_state(progress)}"),
        attempt=progress.attempt,
        maximum_attempts=options.retry_policy.maximum_attempts,
        scheduled_time=timestamp(progress.scheduled_at),
        expiration_time=optional_timestamp(progress.first_scheduled_at + limit if limit else 0),
        last_started_time=optional_timestamp(progress.started_at),
        last_worker_identity=progress.identity,
        last_heartbeat_time=optional_timestamp(progress.heartbeat_at),
        heartbeat_details=None if details is None else Payloads.FromString(details),
        last_failure=None if failure is None else Failure.FromString(failure),
        last_attempt_complete_time=optional_timestamp(progress.failed_at),
        next_attempt_schedule_time=timestamp(progress.scheduled_at) if progress.backing_off else None,
        current_retry_interval=duration(progress.scheduled_at - progress.failed_at) if awaits_retry else None,
        activity_options=convert(options, ActivityOptions),
    )
    if progress.paused_at and progress.control:
        described.paused = True
        described.pause_info.pause_time.CopyFrom(timestamp(progress.paused_at))
        manual = described.pause_info.manual
        manual.identity, manual.reason = progress.control.paused_by, progress.control.pause_reason
    return described


def paused_types(activities: Iterable[ActivityState]) -> list[str]:
    """The values of the search attribute that finds runs with paused activities, in Temporal's form."""
    names = {each.options.activity_type.name for each in activities if each.progress.paused_at}
    return [f"property:activityType={name}" for name in sorted(names)[:_MAX_LISTED_TYPES]]


def _state(progress: ActivityProgress) -> str:
    if progress.cancel_requested_event_id:
        return "CANCEL_REQUESTED"
    if progress.paused_at:
        return "PAUSE_REQUESTED" if progress.started_at else "PAUSED"
    return "STARTED" if progress.started_at else "SCHEDULED"

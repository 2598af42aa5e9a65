"""Folds a run's history into a timeline: one span for each activity, timer, child, Nexus operation and message."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import PendingActivityState, WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import PendingActivityInfo, PendingNexusOperationInfo

from perdure_model.presentation.durations import format_duration
from perdure_model.presentation.nexus import pending_operation
from perdure_model.presentation.payloads import failure_message, format_payload, format_payloads, shorten, stack_trace
from perdure_model.presentation.step_logs import job_created_by
from perdure_protocol import names
from perdure_protocol.conversions import begins_rerun, duration_ns, nanos
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.history_pages import history_events, page_token_at
from perdure_protocol.links import backing_workflow
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_protocol.util.units import SECOND

MAX_TEXT_LENGTH = 2000
# A definition's interpreter batches status reports with timers of at most this. Unlike sleeps, they have no summary.
_MAX_REPORT_TIMER = 10 * SECOND

# For each event that ends a span: the field that names the span's first event, and the span's final state.
_ENDINGS = {
    **{
        f"{subject}_{how}": (field, how.title().replace("_", ""))
        for subject, field in (
            ("activity_task", "scheduled_event_id"),
            ("child_workflow_execution", "initiated_event_id"),
            ("nexus_operation", "scheduled_event_id"),
        )
        for how in ("completed", "failed", "timed_out", "canceled", "terminated")
    },
    "timer_fired": ("started_event_id", "Fired"),
    "timer_canceled": ("started_event_id", "Canceled"),
    "start_child_workflow_execution_failed": ("initiated_event_id", "Failed"),
    "external_workflow_execution_signaled": ("initiated_event_id", "Delivered"),
    "signal_external_workflow_execution_failed": ("initiated_event_id", "Failed"),
    "external_workflow_execution_cancel_requested": ("initiated_event_id", "Delivered"),
    "request_cancel_external_workflow_execution_failed": ("initiated_event_id", "Failed"),
    "workflow_execution_update_completed": ("accepted_event_id", "Completed"),
}
_REQUESTS = {
    "workflow_execution_cancel_requested": "cancel",
    "workflow_execution_paused": "suspend",
    "workflow_execution_unpaused": "resume",
}


@dataclass(slots=True)
class Span:
    """One row of a timeline. Payloads are held as truncated text, so that the history is not kept in memory."""

    event_id: int
    kind: str
    name: str
    state: str
    began: int
    # When the last attempt started, when the span ended, and when a timer or a retry is due. 0 means not set.
    started: int = 0
    ended: int = 0
    due: int = 0
    last_event_id: int = 0
    attempt: int = 0
    summary: str = ""
    identity: str = ""
    input: str = ""
    result: str = ""
    heartbeat: str = ""
    failure: str = ""
    trace: str = ""
    activity_id: str = ""
    # The Job that this activity creates for a step.
    job: str = ""
    # The child workflow, the target of a sent message, or the workflow that backs a Nexus operation.
    namespace: str = ""
    workflow_id: str = ""
    run_id: str = ""

    @property
    def failed(self) -> bool:
        return self.state in ("Failed", "TimedOut", "Terminated")

    @property
    def can_rerun(self) -> bool:
        return self.kind in ("activity", "timer", "child")

    @property
    def is_pending_activity(self) -> bool:
        return self.kind == "activity" and not self.ended

    @property
    def has_log(self) -> bool:
        return bool(self.job) and self.state == "Completed"

    def set_failure(self, failure: Failure) -> None:
        self.failure = shorten(failure_message(failure), MAX_TEXT_LENGTH)
        self.trace = stack_trace(failure)[-2 * MAX_TEXT_LENGTH :]


class Timeline:
    def __init__(self) -> None:
        self.next_event_id = 1
        self.input = ""
        self.previous_run_id = ""
        self.parent_namespace = ""
        self.definition = b""
        self._spans: dict[int, Span] = {}

    async def catch_up(self, engine: Endpoint, namespace: str, run: RunStatus) -> list[Span]:
        """Reads only the events that are new. Returns the spans that they changed."""
        changed: dict[int, Span] = {}
        async for event in events_from(engine, namespace, run, self.next_event_id):
            # A concurrent call may already have added this event.
            if event.event_id == self.next_event_id and (span := self.add(event)):
                changed[span.event_id] = span
        return list(changed.values())

    def spans(self, run: RunStatus) -> list[Span]:
        return self.as_of(run, self._spans.values())

    @staticmethod
    def as_of(run: RunStatus, spans: Iterable[Span]) -> list[Span]:
        """Adds what a history does not hold: the attempts so far of open steps, and the end of the run."""
        if closed := nanos(run.close_event.event_time):
            return [span if span.ended else replace(span, state="Abandoned", ended=closed, due=0) for span in spans]
        pending = {each.activity_id: each for each in run.description.pending_activities}
        operations = {each.scheduled_event_id: each for each in run.description.pending_nexus_operations}

        def with_attempts(span: Span) -> Span:
            if span.activity_id in pending:
                return _in_progress(span, pending[span.activity_id])
            return _operation_in_progress(span, operations[span.event_id]) if span.event_id in operations else span

        return [span if span.ended else with_attempts(span) for span in spans]

    def add(self, event: HistoryEvent) -> Span | None:
        self.next_event_id = event.event_id + 1
        field = event.WhichOneof("attributes")
        if field is None:
            return None
        event_type = field.removesuffix("_event_attributes")
        details, time = getattr(event, field), nanos(event.event_time)
        if event_type in _ENDINGS:
            first_event, state = _ENDINGS[event_type]
            if span := self._spans.get(getattr(details, first_event)):
                span.state, span.ended, span.due, span.last_event_id = state, time, 0, event.event_id
                _set_outcome(span, details)
        elif event_type == "activity_task_started":
            if span := self._spans.get(details.scheduled_event_id):
                span.started, span.attempt, span.identity = time, details.attempt, details.identity
                if details.HasField("last_failure"):
                    span.set_failure(details.last_failure)
        elif event_type == "child_workflow_execution_started":
            if span := self._spans.get(details.initiated_event_id):
                span.state, span.started, span.run_id = "Running", time, details.workflow_execution.run_id
        elif event_type == "nexus_operation_started":
            if span := self._spans.get(details.scheduled_event_id):
                span.state, span.started = "Running", time
                if backing := backing_workflow(event):
                    span.namespace, span.workflow_id, span.run_id = (
                        backing.namespace,
                        backing.workflow_id,
                        backing.run_id,
                    )
        elif event_type == "timer_started" and self._is_report_timer(event):
            return None
        elif span := self._begin(event.event_id, event_type, details, time):
            self._spans[event.event_id] = span
            if event.user_metadata.HasField("summary"):
                span.summary = format_payload(event.user_metadata.summary, 200).strip('"')
        return span

    def _is_report_timer(self, timer: HistoryEvent) -> bool:
        is_short = duration_ns(timer.timer_started_event_attributes.start_to_fire_timeout) <= _MAX_REPORT_TIMER
        return bool(self.definition) and is_short and not timer.user_metadata.HasField("summary")

    def _begin(self, id: int, event_type: str, details: Any, time: int) -> Span | None:
        match event_type:
            case "workflow_execution_started":
                self.input = format_payloads(details.input, MAX_TEXT_LENGTH)
                self.previous_run_id = details.continued_execution_run_id
                self.parent_namespace = details.parent_workflow_namespace
                self.definition = details.header.fields.get(names.DEFINITION_HEADER, Payload()).data
                return None
            case "activity_task_scheduled":
                span = Span(id, "activity", details.activity_type.name, "Queued", time, activity_id=details.activity_id)
                span.job = job_created_by(details)
            case "timer_started":
                length = duration_ns(details.start_to_fire_timeout)
                return Span(id, "timer", format_duration(length), "Waiting", time, due=time + length)
            case "start_child_workflow_execution_initiated":
                span = Span(id, "child", details.workflow_type.name, "Starting", time)
                span.namespace, span.workflow_id = details.namespace, details.workflow_id
            case "nexus_operation_scheduled":
                span = Span(id, "nexus", f"{details.service}/{details.operation}", "Queued", time)
                span.summary = details.endpoint
                span.input = format_payload(details.input, MAX_TEXT_LENGTH) if details.HasField("input") else ""
                return span
            case "workflow_execution_signaled":
                span = Span(id, "signal", details.signal_name, "Received", time, ended=time, identity=details.identity)
            case "workflow_execution_update_accepted":
                update = details.accepted_request.input
                args = format_payloads(update.args, MAX_TEXT_LENGTH)
                return Span(id, "update", update.name, "Running", time, input=args)
            case "signal_external_workflow_execution_initiated":
                span = _sent_message(id, details.signal_name, details, time)
            case "request_cancel_external_workflow_execution_initiated":
                return _sent_message(id, "cancel", details, time)
            case "marker_recorded":
                shown = ", ".join(format_payloads(details.details[name], 200) for name in sorted(details.details)[:10])
                return Span(id, "marker", details.marker_name, "Recorded", time, ended=time, input=shown)
            case "workflow_task_failed":
                if begins_rerun(details):
                    self.previous_run_id = ""
                return _task_failure(id, details, time)
            case "workflow_task_timed_out":
                return Span(id, "task", "workflow task", "TimedOut", time, ended=time)
            case _ if event_type in _REQUESTS:
                reason = shorten(details.cause if hasattr(details, "cause") else details.reason, 200)
                span = Span(id, "request", _REQUESTS[event_type], "Received", time, ended=time, summary=reason)
                span.identity = details.identity
                return span
            case _:
                return None
        span.input = format_payloads(details.input, MAX_TEXT_LENGTH)
        return span


def last_failed_step(spans: list[Span]) -> Span | None:
    """The default starting point of a rerun."""
    return next((span for span in reversed(spans) if span.can_rerun and span.failed), None)


async def events_from(engine: Endpoint, namespace: str, run: RunStatus, first: int) -> AsyncIterator[HistoryEvent]:
    """The events from the id `first` to the last that the run had when its status was read."""
    info = run.description.workflow_execution_info
    if first <= info.history_length:
        async for event in history_events(engine, namespace, info.execution, page_token_at(info.execution, first)):
            if event.event_id <= info.history_length:
                yield event


def _sent_message(id: int, name: str, details: Any, time: int) -> Span:
    target = details.workflow_execution
    return Span(id, "send", name, "Sending", time, namespace=details.namespace, workflow_id=target.workflow_id)


def _task_failure(id: int, details: Any, time: int) -> Span | None:
    if details.cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND:
        # An event arrived while the run was closing, and the next workflow task handled it. Users need not see that.
        return None
    if details.cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW:
        name = "rerun" if begins_rerun(details) else "reset"
        return Span(id, "request", name, "Received", time, ended=time, summary=details.failure.message[:200])
    span = Span(id, "task", "workflow task", "Failed", time, ended=time, identity=details.identity)
    _set_outcome(span, details)
    return span


def _set_outcome(span: Span, details: Any) -> None:
    if hasattr(details, "outcome"):
        details = details.outcome
        if details.HasField("failure"):
            span.state = "Failed"
    if hasattr(details, "failure") and details.HasField("failure"):
        span.set_failure(details.failure)
    elif hasattr(details, "cause"):
        cause = details.DESCRIPTOR.fields_by_name["cause"].enum_type.values_by_number.get(details.cause)
        span.failure = cause.name.partition("_CAUSE_")[2].replace("_", " ").capitalize() if cause else ""
    elif isinstance(getattr(details, "result", None), Payload):
        span.result = format_payload(details.result, MAX_TEXT_LENGTH) if details.HasField("result") else ""
    elif (result := getattr(details, "result", None) or getattr(details, "success", None)) is not None:
        span.result = format_payloads(result, MAX_TEXT_LENGTH)


def activity_state(pending: PendingActivityInfo) -> str:
    if pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED:
        return "Canceling"
    if pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
        return "Running"
    if pending.paused:
        return "Paused" if pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_PAUSED else "Pausing"
    return "Retrying" if pending.HasField("current_retry_interval") else "Queued"


def _operation_in_progress(span: Span, info: PendingNexusOperationInfo) -> Span:
    operation = pending_operation(info)
    span = replace(span, state=operation.state, attempt=operation.attempt, due=operation.retry_at)
    span.set_failure(operation.last_failure)
    return span


def _in_progress(span: Span, pending: PendingActivityInfo) -> Span:
    span = replace(span, state=activity_state(pending), attempt=pending.attempt, identity=pending.last_worker_identity)
    span.started, span.due = nanos(pending.last_started_time), nanos(pending.next_attempt_schedule_time)
    span.heartbeat = format_payloads(pending.heartbeat_details, MAX_TEXT_LENGTH)
    if pending.HasField("last_failure"):
        span.set_failure(pending.last_failure)
    return span

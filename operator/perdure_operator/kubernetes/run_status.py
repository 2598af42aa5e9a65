"""What an execution's status says about a run. No I/O."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from temporalio.api.common.v1 import Payloads
from temporalio.api.enums.v1 import TaskQueueType, WorkflowExecutionStatus
from temporalio.api.failure.v1 import Failure

from perdure_operator.kubernetes.api import Json
from perdure_operator.kubernetes.follower import run_id_of
from perdure_operator.kubernetes.starting import ORIGIN_MEMO
from perdure_operator.kubernetes.verdict import Verdict, clip, failed, stored_size
from perdure_protocol.clock import SECOND
from perdure_protocol.definition import TIMED_OUT, StepSummary, pod_trouble, step_summary
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_protocol.resources.execution import DefinitionStatus
from perdure_protocol.schedules import time_text

STALL_SECONDS = 300
RESULT_BYTES = 8192
# With the conditions, this keeps the whole status under 16 KiB.
_FIELDS_BYTES = 12_000


class _Obstacle(NamedTuple):
    stalls_at: int
    reason: str
    message: str


def verdict_on(run: RunStatus, now: int) -> Verdict:
    return _outcome(run) if run.HasField("close_event") else _wait(run, now)


def stalls_at(run: RunStatus) -> int | None:
    """When the run will have waited too long for a worker or a pod, if it is waiting for one."""
    return min((obstacle.stalls_at for obstacle in _obstacles(run)), default=None)


def fields_of(run: RunStatus) -> Json:
    info = run.description.workflow_execution_info
    fields: Json = {"workflowType": clip(info.type.name, 300), "runId": run_id_of(run)}
    if origin := _origin(run):
        fields["definition"] = origin
    if run.HasField("close_event"):
        fields["completionTime"] = time_text(run.close_event.event_time.ToNanoseconds())
        fields |= _result_fields(run)
    if failure := _failure_fields(run):
        fields["failure"] = failure
    if summary := step_summary(info.memo):
        fields["progress"] = f"{summary.finished}/{summary.total}"
        steps = fields["steps"] = [step.to_manifest() for step in summary.steps]
        while steps and stored_size(fields) + stored_size(info.execution.workflow_id) > _FIELDS_BYTES:
            del steps[0]
    return fields


def result_of(run: RunStatus) -> Any:
    """What the workflow returned. Raises ValueError if that is not JSON."""
    return _decode(run.close_event.workflow_execution_completed_event_attributes.result)


def _outcome(run: RunStatus) -> Verdict:
    event = run.close_event
    match event.WhichOneof("attributes"):
        case "workflow_execution_completed_event_attributes":
            return Verdict("Complete", "Completed", "The workflow completed.", ready=True)
        case "workflow_execution_failed_event_attributes":
            failure = event.workflow_execution_failed_event_attributes.failure
            timed_out = failure.application_failure_info.type == TIMED_OUT
            return failed("TimedOut" if timed_out else "WorkflowFailed", _explain(failure))
        case "workflow_execution_timed_out_event_attributes":
            return failed("TimedOut", "The workflow ran past its executionTimeout or runTimeout.")
        case "workflow_execution_canceled_event_attributes":
            return failed("Canceled", "The workflow was canceled.")
    reason = event.workflow_execution_terminated_event_attributes.reason
    return failed("Terminated", f"The workflow was terminated: {reason}" if reason else "The workflow was terminated.")


def _wait(run: RunStatus, now: int) -> Verdict:
    description = run.description
    summary = step_summary(description.workflow_execution_info.memo)
    if description.workflow_execution_info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_PAUSED:
        return _running("Suspended", "The run is suspended. Signals and results that arrive are kept.")
    if run.HasField("task_failure"):
        message = f"The workflow's code failed, and is tried again until it is fixed: {_explain(run.task_failure)}"
        return _running("WorkflowTaskFailed", message, stalled=True)
    if summary and summary.stalled:
        return _running("StepStalled", summary.stalled, stalled=True)
    if oldest := min(_obstacles(run), default=None):
        return _running(oldest.reason, oldest.message, stalled=now >= oldest.stalls_at)
    verdict = _work(run, summary)
    if description.workflow_extended_info.cancel_requested:
        return replace(verdict, reason="Canceling", message=f"Cleaning up after a cancellation. {verdict.message}")
    return verdict


def _obstacles(run: RunStatus) -> Iterator[_Obstacle]:
    patience = STALL_SECONDS * SECOND
    for awaited in run.awaited_workers:
        task = "an activity" if awaited.kind == TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY else "the workflow"
        message = f'Waiting for a worker on the task queue "{awaited.task_queue}" to run {task}.'
        yield _Obstacle(awaited.since + patience, "WaitingForWorker", message)
    for message, since in filter(None, map(pod_trouble, run.description.pending_activities)):
        yield _Obstacle(int(since.timestamp()) * SECOND + patience, "PodCannotStart", message)


def _work(run: RunStatus, summary: StepSummary | None) -> Verdict:
    description = run.description
    for activity in description.pending_activities:
        if activity.HasField("last_failure"):
            name, cause = activity.activity_type.name, _explain(activity.last_failure)
            return _running("RetryingActivity", f"The activity {name} is on attempt {activity.attempt}, after: {cause}")
    if activities := description.pending_activities:
        return _running(
            "RunningActivity", _steps(summary) or f"Running the activity {activities[0].activity_type.name}."
        )
    if children := description.pending_children:
        return _running("WaitingForChild", f"Waiting for the child workflow {children[0].workflow_id}.")
    if description.HasField("pending_workflow_task"):
        return _running("Working", "A worker is running the workflow.")
    steps = _steps(summary)
    if run.next_timer and "signal" not in steps:
        return _running("WaitingForTimer", steps or f"Waiting for a timer, due at {time_text(run.next_timer)}.")
    return _running("WaitingForSignal", steps or "Waiting for a signal.")


def _steps(summary: StepSummary | None) -> str:
    active = [step for step in summary.steps if step.state in ("Running", "Compensating")] if summary else []
    return " ".join(f"Step {step.name}: {(step.message or step.state).rstrip('.')}." for step in active)


def _running(reason: str, message: str, stalled: bool = False) -> Verdict:
    return Verdict("Running", reason, message, stalled=stalled)


def _causes(failure: Failure) -> Iterator[Failure]:
    yield failure
    while failure.HasField("cause"):
        yield (failure := failure.cause)


def _explain(failure: Failure) -> str:
    """The messages from the outermost to the cause, without those that the one before already quotes."""
    text = ""
    for each in _causes(failure):
        if each.message not in text:
            text = f"{text.rstrip('.')}: {each.message}" if text else each.message
    return text or failure.application_failure_info.type


def _failure_fields(run: RunStatus) -> Json | None:
    failure = run.close_event.workflow_execution_failed_event_attributes.failure
    if not failure.ByteSize() and not run.HasField("close_event"):
        failure = run.task_failure
    if not failure.ByteSize():
        return None
    innermost_first = list(_causes(failure))[::-1]
    fields = {"message": clip(_explain(failure), 2000)}
    if kind := next(filter(None, (each.application_failure_info.type for each in innermost_first)), None):
        fields["type"] = clip(kind, 200)
    # A definition's own failure is raised by the interpreter, whose traceback tells the reader nothing.
    traced = innermost_first[:-1] if step_summary(run.description.workflow_execution_info.memo) else innermost_first
    if trace := next(filter(None, (each.stack_trace for each in traced)), None):
        fields["stackTrace"] = clip(trace, 4000, keep_end=True)
    return fields


def _result_fields(run: RunStatus) -> Json:
    payloads = run.close_event.workflow_execution_completed_event_attributes.result
    try:
        # The first test spares decoding megabytes only to leave them out.
        if payloads.ByteSize() > 8 * RESULT_BYTES or stored_size(result := _decode(payloads)) > RESULT_BYTES:
            raise ValueError(f"it is over {RESULT_BYTES} bytes")
        json.loads(json.dumps(result), parse_int=_storable, parse_float=_storable, parse_constant=_storable)
    except (ValueError, RecursionError) as error:
        execution = run.description.workflow_execution_info.execution
        advice = f"`temporal workflow result` prints it, given this namespace, workflowId and runId {execution.run_id}"
        return {"resultNote": f"The result is left out, because {clip(str(error), 200)}. {advice}."}
    return {"result": result}


def _storable(number: str) -> None:
    exact = abs(int(number)) < 2**63 if number.lstrip("-").isdigit() else math.isfinite(float(number))
    if not exact:
        raise ValueError(f"Kubernetes cannot store the number {number:.30}")


def _decode(payloads: Payloads) -> Any:
    values = []
    for payload in payloads.payloads:
        encoding = payload.metadata.get("encoding", b"").decode(errors="replace")
        if encoding not in ("binary/null", "json/plain", "json/protobuf"):
            raise ValueError(f"its encoding is {encoding:.50}, not JSON")
        values.append(None if encoding == "binary/null" else json.loads(payload.data))
    return values[0] if len(values) == 1 else values or None


def _origin(run: RunStatus) -> Json | None:
    payload = run.description.workflow_execution_info.memo.fields.get(ORIGIN_MEMO)
    try:
        # Any client can write a memo.
        return DefinitionStatus.model_validate_json(payload.data[:1000]).to_manifest() if payload else None
    except ValueError:
        return None

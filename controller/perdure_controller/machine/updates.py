"""Updates: requests that are sent with a workflow task, and become events only if the workflow accepts them."""

from typing import NamedTuple

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import DecodeError
from temporalio.api.errordetails.v1 import WorkflowNotReadyFailure
from temporalio.api.failure.v1 import ApplicationFailureInfo, Failure
from temporalio.api.history import v1 as events
from temporalio.api.protocol.v1 import Message
from temporalio.api.update.v1 import Acceptance, Meta, Outcome, Rejection, Request, Response

from perdure_controller.machine import history, history_limits, workflow_tasks
from perdure_controller.machine.record_format import WorkflowTask
from perdure_controller.machine.state import AdmittedUpdate, Run
from perdure_protocol import limits
from perdure_protocol.callback_tokens import check_callbacks
from perdure_protocol.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from perdure_protocol.validation import check_size, trim_causes


class UpdateMessage(NamedTuple):
    """A worker's message about an update."""

    update_id: str
    body: Acceptance | Rejection | Response


def admit(run: Run, request: Request) -> AdmittedUpdate | None:
    """None if the history already has this update."""
    id = request.meta.update_id
    if id in run.updates:
        return None
    run.check_has_code()
    run.check_open()
    if id not in run.admitted:
        size = request.ByteSize()
        _check_can_take_update(run, size)
        run.admitted[id] = AdmittedUpdate(request, size)
    if run.progress.first_task_at:
        workflow_tasks.skip_start_delay(run)
    elif run.task is None:
        workflow_tasks.schedule(run, speculative=True)
    return run.admitted[id]


def send(run: Run, task: WorkflowTask) -> list[Message]:
    """The admitted updates that fit in the task, in order. The rest wait for the next task."""
    messages, room = [], limits.TASK_MESSAGE_BYTES
    for id, update in run.admitted.items():
        if update.sent:
            continue
        if room <= 0:
            break
        room -= update.size
        update.sent = True
        body = Packed()
        body.Pack(update.request)
        message = Message(id=f"{id}/request", protocol_instance_id=id, event_id=task.started_event_id - 1, body=body)
        messages.append(message)
    return messages


def read(message: Message) -> UpdateMessage:
    for body in (Acceptance(), Rejection(), Response()):
        try:
            if message.body.Unpack(body):
                if isinstance(body, Response):
                    trim_causes(body.outcome.failure)
                    check_size("An update's outcome", body.outcome)
                return UpdateMessage(message.protocol_instance_id, body)
        except DecodeError:
            break
    raise InvalidArgument(f"Message {message.id} is not an update's acceptance, rejection or response.")


def check(run: Run, message: UpdateMessage, stages: dict[str, type]) -> None:
    """`stages` holds the type of this task's previous message for each update."""
    id, body = message
    progress = run.updates.get(id)
    last = stages.get(id)
    if last is None and progress and progress.accepted_event_id:
        last = Response if progress.completed_event_id else Acceptance
    expected = Acceptance if isinstance(body, Response) else None
    if last is not expected:
        raise InvalidArgument(f"A {type(body).__name__} of update {id} is out of order.")
    if isinstance(body, Acceptance) and not (progress or id in run.admitted):
        if not body.HasField("accepted_request"):
            raise InvalidArgument(f"Update {id} was not sent to this workflow.")
        check_callbacks(body.accepted_request.completion_callbacks)
    stages[id] = type(body)


def record(run: Run, message: UpdateMessage) -> events.HistoryEvent | None:
    id, body = message
    admitted = run.admitted.pop(id, None)
    if isinstance(body, Rejection):
        if admitted:
            admitted.rejection = Outcome(failure=body.failure)
        return None
    if isinstance(body, Response):
        completed = events.WorkflowExecutionUpdateCompletedEventAttributes(
            meta=Meta(update_id=id, identity=body.meta.identity),
            accepted_event_id=run.updates[id].accepted_event_id,
            outcome=body.outcome,
        )
        return history.append(run, completed)
    accepted = events.WorkflowExecutionUpdateAcceptedEventAttributes(
        protocol_instance_id=id,
        accepted_request_message_id=body.accepted_request_message_id,
        accepted_request_sequencing_event_id=body.accepted_request_sequencing_event_id,
    )
    # After a reset, the request is in an event of its own.
    if id not in run.updates:
        accepted.accepted_request.CopyFrom(admitted.request if admitted else body.accepted_request)
    event = history.append(run, accepted)
    if links := accepted.accepted_request.links:
        event.links.extend(links)
    return event


def reject_ignored(run: Run) -> None:
    for id in [id for id, update in run.admitted.items() if update.sent]:
        run.admitted.pop(id).rejection = _failed(
            "UnprocessedUpdate", "Workflow Update is rejected because it wasn't processed by worker."
        )


def defer(run: Run) -> None:
    for update in run.admitted.values():
        update.sent = False


def workflow_closed_outcome() -> Outcome:
    """The outcome of an accepted update whose run closed first."""
    return _failed(
        "AcceptedUpdateCompletedWorkflow",
        "Workflow Update failed because the Workflow completed before the Update completed.",
    )


def _failed(kind: str, message: str) -> Outcome:
    info = ApplicationFailureInfo(type=kind, non_retryable=True)
    return Outcome(failure=Failure(message=message, source="Server", application_failure_info=info))


def _check_can_take_update(run: Run, size: int) -> None:
    history_limits.check_message(run, size)
    run.check_not_held_back()
    if run.paused:
        raise FailedPrecondition("The workflow is paused, so it cannot be updated.")
    if workflow_tasks.keeps_failing(run):
        raise FailedPrecondition(
            "Unable to perform workflow execution update due to Workflow Task in failed state.",
            WorkflowNotReadyFailure(),
        )
    if len(run.admitted) >= limits.PENDING_PER_KIND:
        raise ResourceExhausted(f"The run has reached the limit of {limits.PENDING_PER_KIND} waiting updates.")

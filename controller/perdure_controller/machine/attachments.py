"""What a Nexus handler's requests attach to a run that exists already, and the links that their replies carry."""

from temporalio.api.common.v1 import Link
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import WorkflowExecutionOptionsUpdatedEventAttributes as OptionsUpdated
from temporalio.api.update.v1 import Request
from temporalio.api.workflowservice import v1 as api

from perdure_controller.machine import callbacks, history_limits, workflow_tasks
from perdure_controller.machine.signals import WorkflowBusy
from perdure_controller.machine.state import Run
from perdure_protocol.links import event_link


def attach_start(run: Run, request: api.StartWorkflowExecutionRequest) -> None:
    """For a start that uses the open run with its workflow id."""
    wanted, attached = request.on_conflict_options, OptionsUpdated()
    if wanted.attach_request_id:
        attached.attached_request_id = request.request_id
    if wanted.attach_completion_callbacks:
        new = callbacks.missing(run, callbacks.WORKFLOW, request.completion_callbacks)
        callbacks.check_room(run, callbacks.WORKFLOW, new)
        attached.attached_completion_callbacks.extend(new)
    links = list(request.links) if wanted.attach_links else []
    if attached.ByteSize() or links:
        _add_event(run, attached, links)


def attach_update(run: Run, request: Request) -> bool:
    """Adds the request's callbacks to an accepted update. Returns False if the update has ended."""
    id = request.meta.update_id
    if run.close is not None or run.updates[id].completed_event_id:
        return False
    if new := callbacks.missing(run, id, request.completion_callbacks):
        # The task may complete the update, and a buffered event would come after that in the history.
        if run.task is not None and run.task.started_event_id:
            raise WorkflowBusy
        callbacks.check_room(run, id, new)
        attached = OptionsUpdated()
        attached.workflow_update_options.add(
            update_id=id, attached_request_id=request.request_id, attached_completion_callbacks=new
        )
        _add_event(run, attached, list(request.links))
    return True


def link_start(response: api.StartWorkflowExecutionResponse, request: api.StartWorkflowExecutionRequest) -> None:
    run = (request.namespace, request.workflow_id, response.run_id)
    if response.started or not request.on_conflict_options.attach_request_id:
        link = event_link(*run, EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED, 1)
    else:
        link = event_link(*run, EventType.EVENT_TYPE_WORKFLOW_EXECUTION_OPTIONS_UPDATED, request.request_id)
    response.link.CopyFrom(link)


def signal_link(run: Run, request_id: str) -> Link:
    signaled = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED
    return event_link(run.namespace, run.workflow_id, run.run_id, signaled, request_id)


def update_link(namespace: str, workflow_id: str, run_id: str, request_id: str) -> Link:
    accepted = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ACCEPTED
    return event_link(namespace, workflow_id, run_id, accepted, request_id)


def _add_event(run: Run, attached: OptionsUpdated, links: list[Link]) -> None:
    size = attached.ByteSize() + sum(link.ByteSize() for link in links)
    history_limits.check_commands(run, size)
    history_limits.count_event(run, size)
    event = workflow_tasks.receive(run, attached)
    event.worker_may_ignore = True
    event.links.extend(links)

"""What the runs of standalone activities and of standalone Nexus operations have in common."""

from google.protobuf.message import Message
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import TerminateWorkflowExecutionRequest

from perdure_controller.machine import workflow_close
from perdure_controller.machine.state import Run
from perdure_protocol.conversions import convert
from perdure_protocol.errors import FailedPrecondition, NotFound
from perdure_protocol.standalone import ACTIVITY

# The event after the run's first.
SCHEDULED_EVENT_ID = 2


def mark(run: Run) -> None:
    """For a run that has only just begun. The id is not enough, since a workflow of format 1 may have any id.

    Every workflow's first event has a task timeout, so a standalone run is known by having none.
    """
    run.options.ClearField("workflow_task_timeout")
    run.task_timeout, run.is_standalone = 0, True


def check_is_standalone(run: Run) -> None:
    if not run.is_standalone:
        raise NotFound(f"{run.workflow_id} is a workflow, not a standalone {_noun(run)}.")


def check_open(run: Run) -> None:
    if run.close is not None:
        raise FailedPrecondition(f"The {_noun(run)} has already ended.")


def terminate(run: Run, request: Message) -> None:
    if run.close is not None and run.close.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_TERMINATED:
        return
    check_open(run)
    workflow_close.terminate(run, convert(request, TerminateWorkflowExecutionRequest))


def _noun(run: Run) -> str:
    return "activity" if run.workflow_id.startswith(ACTIVITY.id_prefix) else "operation"

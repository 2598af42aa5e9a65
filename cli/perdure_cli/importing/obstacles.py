"""The reasons for which a run cannot move, and those for which it cannot move yet."""

from temporalio.api.enums.v1 import CallbackState, ParentClosePolicy, PendingWorkflowTaskState
from temporalio.api.workflow.v1 import CallbackInfo

from perdure_cli.importing.source import Run, Source
from perdure_controller.machine.imports import is_running
from perdure_protocol.conversions import json_string
from perdure_protocol.search_attributes import SCHEDULED_BY

# A newer Temporal server tells a schedule of its runs' ends through a callback to this address.
_INTERNAL_URL = "temporal://internal"


class CannotMove(Exception):
    """The run stays on the source. The message says why, to the user."""

    def __init__(self, reason: str, workflow_id: str = "") -> None:
        super().__init__(reason)
        # The member of the family that the reason is about.
        self.workflow_id = workflow_id


class Busy(CannotMove):
    """It may be able to move in a moment."""


def schedule_of(run: Run) -> str:
    attributes = run.info.search_attributes.indexed_fields
    return (json_string(attributes[SCHEDULED_BY]) or "") if SCHEDULED_BY in attributes else ""


def check_movable(source: Source, run: Run) -> None:
    if reason := _why_not(source, run):
        raise CannotMove(reason, run.workflow_id)


def _why_not(source: Source, run: Run) -> str:
    info = run.info
    if info.parent_namespace_id not in ("", source.namespace_id):
        return "Its parent is in another namespace."
    if reason := nexus_tie(run):
        return reason
    if info.assigned_build_id or info.most_recent_worker_version_stamp.use_versioning:
        return "It is versioned by the deprecated build id rules, which Perdure lacks."
    if info.versioning_info.behavior and not info.versioning_info.deployment_version.build_id:
        return "It is versioned by a preview of worker deployments, which Perdure lacks."
    return ""


def nexus_tie(run: Run) -> str:
    if run.description.pending_nexus_operations:
        return "It waits for a Nexus operation, whose result would go to Temporal."
    if any(_is_owed(run, each) for each in run.description.callbacks):
        return "It has a completion callback, as the workflow behind a Nexus operation does."
    return ""


def _is_owed(run: Run, callback: CallbackInfo) -> bool:
    is_for_schedule = callback.callback.nexus.url == _INTERNAL_URL and schedule_of(run)
    return not is_for_schedule and callback.state != CallbackState.CALLBACK_STATE_SUCCEEDED


def check_idle(run: Run, *, allow_activities: bool) -> None:
    """Work that is under way on the source could not be reported once the run is stopped, and would be done twice."""
    description = run.description
    if description.pending_workflow_task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED:
        raise Busy("A worker is running its workflow task.", run.workflow_id)
    if any(not child.run_id for child in run.pending_children):
        raise Busy("It is starting a child.", run.workflow_id)
    for activity in description.pending_activities:
        if is_running(activity) and not allow_activities:
            name = activity.activity_type.name
            raise Busy(f"Its activity {name} is running. Wait, or give --running-activities.", run.workflow_id)


async def check_cancellation_unseen(source: Source, parent: Run, child: Run) -> None:
    """Stopping the parent cancels such a child on the source. That can be undone until a worker acts on it."""
    cancels = any(
        each.workflow_id == child.workflow_id
        and each.parent_close_policy == ParentClosePolicy.PARENT_CLOSE_POLICY_REQUEST_CANCEL
        for each in parent.pending_children
    )
    if cancels and await source.is_polled(child.info.task_queue):
        raise Busy(
            f"It is canceled when its parent closes, and a worker on {child.info.task_queue} would act on that. "
            "Stop that queue's workers, and allow 70 seconds.",
            child.workflow_id,
        )

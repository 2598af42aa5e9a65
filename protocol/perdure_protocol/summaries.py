"""A stored summary leaves out the fields that only repeat others, which are half of a short run's."""

from temporalio.api.activity.v1 import ActivityExecutionListInfo
from temporalio.api.enums.v1 import ActivityExecutionStatus, WorkflowExecutionStatus
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from perdure_protocol import standalone
from perdure_protocol.conversions import convert


def with_implied_fields(summary: WorkflowExecutionInfo) -> WorkflowExecutionInfo:
    """Fills in the summary, and returns it."""
    if not summary.HasField("root_execution"):
        summary.root_execution.CopyFrom(summary.execution)
    if not summary.HasField("execution_time"):
        summary.execution_time.CopyFrom(summary.start_time)
    summary.first_run_id = summary.first_run_id or summary.execution.run_id
    return summary


def as_activity(summary: WorkflowExecutionInfo) -> ActivityExecutionListInfo:
    """For the summary of a standalone activity's run."""
    status = WorkflowExecutionStatus.Name(summary.status).replace("WORKFLOW", "ACTIVITY")
    listed = convert(
        with_implied_fields(summary),
        ActivityExecutionListInfo,
        activity_id=standalone.ACTIVITY.id_of(summary.execution.workflow_id),
        run_id=summary.execution.run_id,
        activity_type={"name": summary.type.name},
        schedule_time=summary.start_time,
        status=ActivityExecutionStatus.Value(status),
    )
    if summary.HasField("close_time"):
        listed.state_size_bytes = summary.history_size_bytes
    else:
        # An open run's summary is not written at every transition.
        listed.ClearField("state_transition_count")
    return listed

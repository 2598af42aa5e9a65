"""A stored summary leaves out the fields that only repeat others, which are half of a short run's."""

from temporalio.api.activity.v1 import ActivityExecutionListInfo
from temporalio.api.enums.v1 import ActivityExecutionStatus, NexusOperationExecutionStatus, WorkflowExecutionStatus
from temporalio.api.nexus.v1 import NexusOperationExecutionListInfo
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from perdure_protocol import standalone
from perdure_protocol.conversions import convert, json_string
from perdure_protocol.search_attributes import NEXUS_OPERATION, NEXUS_SERVICE


def with_implied_fields(summary: WorkflowExecutionInfo) -> WorkflowExecutionInfo:
    """Fills in the summary, and returns it."""
    if not summary.HasField("root_execution"):
        summary.root_execution.CopyFrom(summary.execution)
    if not summary.HasField("execution_time"):
        summary.execution_time.CopyFrom(summary.start_time)
    summary.first_run_id = summary.first_run_id or summary.execution.run_id
    return summary


def as_operation(summary: WorkflowExecutionInfo) -> NexusOperationExecutionListInfo:
    """For the summary of a standalone Nexus operation's run."""
    # Only the calls on workflows can suspend such a run, and operations have no status for that.
    status = WorkflowExecutionStatus.Name(summary.status).replace("WORKFLOW", "NEXUS_OPERATION")
    listed = convert(
        with_implied_fields(summary),
        NexusOperationExecutionListInfo,
        operation_id=standalone.OPERATION.id_of(summary.execution.workflow_id),
        run_id=summary.execution.run_id,
        endpoint=summary.task_queue,
        schedule_time=summary.start_time,
        status=NexusOperationExecutionStatus.Value(status.replace("PAUSED", "RUNNING")),
    )
    attributes = listed.search_attributes.indexed_fields
    listed.service, listed.operation = (
        json_string(attributes[name]) or "" for name in (NEXUS_SERVICE, NEXUS_OPERATION)
    )
    del attributes[NEXUS_SERVICE], attributes[NEXUS_OPERATION]
    if summary.HasField("close_time"):
        listed.state_size_bytes = summary.history_size_bytes
    else:
        listed.ClearField("state_transition_count")
    return listed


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

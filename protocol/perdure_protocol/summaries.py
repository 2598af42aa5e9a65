"""A stored summary leaves out the fields that only repeat others, which are half of a short run's."""

from temporalio.api.workflow.v1 import WorkflowExecutionInfo


def with_implied_fields(summary: WorkflowExecutionInfo) -> WorkflowExecutionInfo:
    """Fills in the summary, and returns it."""
    if not summary.HasField("root_execution"):
        summary.root_execution.CopyFrom(summary.execution)
    if not summary.HasField("execution_time"):
        summary.execution_time.CopyFrom(summary.start_time)
    summary.first_run_id = summary.first_run_id or summary.execution.run_id
    return summary

"""The status, duration and labels that lists show for a run, and a builder of common filters."""

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from perdure_protocol.conversions import nanos

_PROBLEMS = "TemporalReportedProblems"
_NAMES = {
    number: name.removeprefix("WORKFLOW_EXECUTION_STATUS_").title().replace("_", "").replace("Paused", "Suspended")
    for name, number in WorkflowExecutionStatus.items()
}


def status_name(status: WorkflowExecutionStatus.ValueType) -> str:
    return _NAMES[status]


def status_of(info: WorkflowExecutionInfo, stalled: bool = False) -> str:
    """One of STATUSES."""
    stalled = stalled or _PROBLEMS in info.search_attributes.indexed_fields
    return "Stalled" if stalled and _NAMES[info.status] == "Running" else _NAMES[info.status]


def run_duration(info: WorkflowExecutionInfo, now: int) -> int:
    return (nanos(info.close_time) or now) - nanos(info.start_time)


def labels_of(info: WorkflowExecutionInfo) -> dict[str, Payload]:
    """The memo and the search attributes, without Perdure's internal entries."""
    fields = {**info.memo.fields, **info.search_attributes.indexed_fields}
    return {name: fields[name] for name in sorted(fields) if name != _PROBLEMS and not name.startswith("perdure-")}


def run_filter(status: str = "", workflow_type: str = "", task_queue: str = "", id: str = "", more: str = "") -> str:
    """`id` is any part of the workflow id, and `more` is a further filter. Running includes stalled runs."""
    conditions = [f"WorkflowId CONTAINS {filter_literal(id)}"] if id else []
    stored_status = "Running" if status == "Stalled" else status
    fields = {"ExecutionStatus": stored_status, "WorkflowType": workflow_type, "TaskQueue": task_queue}
    conditions += [f"{field} = {filter_literal(value)}" for field, value in fields.items() if value]
    if status == "Stalled":
        conditions.append(f"{_PROBLEMS} IS NOT NULL")
    if more := more.strip():
        conditions.append(f"({more})" if conditions else more)
    return " AND ".join(conditions)


def filter_literal(text: str) -> str:
    """Quotes text as a string literal of the filter language."""
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"

"""How a reference to a value in object storage looks to those who do not follow it, such as the server and the page."""

from temporalio.api.command.v1 import Command
from temporalio.api.common.v1 import Header, Payload, Payloads
from temporalio.api.enums.v1 import WorkflowExecutionStatus

from perdure_protocol.conversions import json_string
from perdure_protocol.names import NAMESPACE_HEADER

REFERENCE = b"json/perdure-reference"

STAYS_IN_NAMESPACE = "A reference to a stored value cannot be sent to another namespace."
SET_STORAGE = "For larger arguments and results, set PERDURE_STORAGE to object storage, in clients and workers."

# A worker that ended a run in one of these ways has read its history, and put the run's hold on each value in it.
READ_BY_A_WORKER = (
    WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_COMPLETED,
    WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW,
)


def is_reference(payloads: Payloads) -> bool:
    """One reference stands for all the payloads of a field, such as all the arguments of a call."""
    items = payloads.payloads
    return len(items) == 1 and items[0].metadata.get("encoding") == REFERENCE


def stored_bytes(reference: Payload) -> int:
    return sum(each.size_bytes for each in reference.external_payloads)


def namespace_in(header: Header) -> str:
    """The namespace that the header of an activity or a child names, or empty."""
    return (json_string(header.fields[NAMESPACE_HEADER]) or "") if NAMESPACE_HEADER in header.fields else ""


def receiving_namespace(command: Command, parent_namespace: str) -> str:
    """Where a command's value goes, or empty if it names no namespace. Each can read only its own stored values."""
    if command.HasField("complete_workflow_execution_command_attributes"):
        return parent_namespace
    child = command.start_child_workflow_execution_command_attributes
    for header in (command.schedule_activity_task_command_attributes.header, child.header):
        if namespace := namespace_in(header):
            return namespace
    return child.namespace or command.signal_external_workflow_execution_command_attributes.namespace

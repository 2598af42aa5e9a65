"""Checks on activities and child workflows that run in another namespace."""

from collections.abc import Iterable

from temporalio.api.command.v1 import Command
from temporalio.api.common.v1 import Header, Payloads
from temporalio.api.enums.v1 import WorkflowIdReusePolicy
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_protocol.conversions import json_string
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.large_values import REFERENCE, STAYS_IN_NAMESPACE, is_reference, receiving_namespace
from perdure_protocol.names import DEFINITION_HEADER, NAMESPACE_HEADER, UNREAD_SIGNALS_HEADER


def target_namespace(header: Header) -> str:
    """The namespace that the header names, if any. Temporal's command for activities has no field for one."""
    fields = header.fields
    if NAMESPACE_HEADER not in fields:
        return ""
    namespace = json_string(fields[NAMESPACE_HEADER])
    if namespace is None or not namespace.isprintable() or len(namespace) > 255:
        raise InvalidArgument(f"The header {NAMESPACE_HEADER} must be a namespace's name, as a JSON string.")
    return namespace


def refuse_references(commands: Iterable[Command], namespace: str, parent_namespace: str) -> None:
    """The other namespace's worker would take a reference for one of its own, and might send back what it names."""
    for command in commands:
        if receiving_namespace(command, parent_namespace) not in ("", namespace):
            attributes = getattr(command, command.WhichOneof("attributes") or "")
            if any(_holds_reference(value) for _, value in attributes.ListFields()):
                raise InvalidArgument(STAYS_IN_NAMESPACE)


def _holds_reference(field: object) -> bool:
    if isinstance(field, Header):
        # A child reads the signals in this header as its own.
        return UNREAD_SIGNALS_HEADER in field.fields and REFERENCE in field.fields[UNREAD_SIGNALS_HEADER].data
    return isinstance(field, Payloads) and is_reference(field)


def is_privileged_start(caller: str, child: StartWorkflowExecutionRequest) -> bool:
    """Whether the start would run the caller's own definition, or terminate a run, in another namespace."""
    return caller != child.namespace and (
        DEFINITION_HEADER in child.header.fields
        or child.workflow_id_reuse_policy == WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_TERMINATE_IF_RUNNING
    )

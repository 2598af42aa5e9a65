"""Standalone work, such as an activity that no workflow scheduled, is a run that never has a workflow task.

Its workflow id is its own id with its kind's prefix, so it is stored, routed, listed and retained as any run is.
"""

from typing import NamedTuple

from perdure_protocol.errors import InvalidArgument
from perdure_protocol.search_attributes import NEXUS_OPERATION, NEXUS_SERVICE


class StandaloneKind(NamedTuple):
    id_prefix: str
    # What its filters call the run's WorkflowId and WorkflowType.
    id_field: str
    type_field: str
    # Other names in its filters, each with the field or the search attribute that holds it.
    other_fields: tuple[tuple[str, str], ...] = ()

    def workflow_id(self, id: str) -> str:
        return self.id_prefix + id

    def id_of(self, workflow_id: str) -> str:
        return workflow_id.removeprefix(self.id_prefix)


ACTIVITY = StandaloneKind("perdure-activity:", "ActivityId", "ActivityType")
# The type of an operation's run is SERVICE/OPERATION.
OPERATION = StandaloneKind(
    "perdure-nexus:",
    "OperationId",
    "WorkflowType",
    (("Endpoint", "TaskQueue"), ("Service", NEXUS_SERVICE), ("Operation", NEXUS_OPERATION)),
)
STANDALONE_PREFIXES = (ACTIVITY.id_prefix, OPERATION.id_prefix)


def check_not_standalone(workflow_id: str) -> None:
    if workflow_id.startswith(STANDALONE_PREFIXES):
        prefix = workflow_id.partition(":")[0]
        raise InvalidArgument(f"An id that begins with {prefix}: is reserved, and names no workflow.")

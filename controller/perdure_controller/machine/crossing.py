"""Work that a run asks for in another namespace."""

import json
from typing import Protocol

from temporalio.api.common.v1 import Header

from perdure_controller.machine.state import Run
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.names import NAMESPACE_HEADER


class Headed(Protocol):
    @property
    def header(self) -> Header: ...


def namespace_of(run: Run, asked: Headed) -> str:
    """Where an activity or a child is to run. Temporal's commands for activities have no field for it."""
    fields = asked.header.fields
    if NAMESPACE_HEADER not in fields:
        return run.namespace
    try:
        namespace = json.loads(fields[NAMESPACE_HEADER].data[:1000])
    except ValueError:
        namespace = None
    if not isinstance(namespace, str) or not namespace.isprintable():
        raise InvalidArgument(f"The header {NAMESPACE_HEADER} must be a namespace's name, as a JSON string.")
    return namespace or run.namespace

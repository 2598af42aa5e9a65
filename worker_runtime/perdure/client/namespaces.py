"""`client.namespaces`: creates, lists and changes the server's namespaces."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta

from temporalio.api.workflowservice import v1 as api

from perdure.client.connection import NamespaceConnection
from perdure.options import Seconds, set_durations
from perdure_protocol import calls
from perdure_protocol.errors import InvalidArgument


@dataclass(frozen=True)
class Namespace:
    name: str
    description: str
    # How long a closed run is kept, unless a policy says otherwise.
    retention: timedelta


class Namespaces:
    def __init__(self, connection: NamespaceConnection) -> None:
        self._connection = connection

    async def create(self, name: str, *, retention: Seconds | None = None, description: str = "") -> None:
        """Raises AlreadyExists."""
        request = api.RegisterNamespaceRequest(namespace=name, description=description)
        set_durations(request, workflow_execution_retention_period=retention)
        _refuse_zero(retention)
        await self._connection.call(calls.REGISTER_NAMESPACE, request)

    async def update(self, name: str, *, retention: Seconds | None = None, description: str = "") -> None:
        """Changes only what is given."""
        request = api.UpdateNamespaceRequest(namespace=name)
        request.update_info.description = description
        set_durations(request.config, workflow_execution_retention_ttl=retention)
        _refuse_zero(retention)
        await self._connection.call(calls.UPDATE_NAMESPACE, request)

    async def describe(self, name: str) -> Namespace:
        request = api.DescribeNamespaceRequest(namespace=name)
        return _namespace(await self._connection.call(calls.DESCRIBE_NAMESPACE, request))

    async def list(self) -> AsyncIterator[Namespace]:
        async for page in self._connection.pages(calls.LIST_NAMESPACES, api.ListNamespacesRequest()):
            for each in page.namespaces:
                yield _namespace(each)


def _refuse_zero(retention: Seconds | None) -> None:
    # The API would take it for a retention that is not given.
    if retention is not None and not retention:
        raise InvalidArgument("The retention must be at least one second.")


def _namespace(described: api.DescribeNamespaceResponse) -> Namespace:
    info = described.namespace_info
    return Namespace(info.name, info.description, described.config.workflow_execution_retention_ttl.ToTimedelta())

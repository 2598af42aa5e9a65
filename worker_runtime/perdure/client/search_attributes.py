"""`client.search_attributes`: registers the names by which a namespace's runs can be filtered."""

from typing import Literal

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice import v1 as operator

from perdure.client.connection import NamespaceConnection
from perdure.options import choose
from perdure_protocol import calls
from perdure_protocol.search_attributes import TYPE_NAMES

AttributeType = Literal["Text", "Keyword", "Int", "Double", "Bool", "Datetime", "KeywordList"]

_TYPES = {name: IndexedValueType.ValueType(kind) for kind, name in TYPE_NAMES.items()}


class SearchAttributes:
    def __init__(self, connection: NamespaceConnection) -> None:
        self._connection = connection

    async def add(self, name: str, type: AttributeType) -> None:
        """Does nothing if the name has this type already. Raises AlreadyExists if it has another."""
        request = operator.AddSearchAttributesRequest(namespace=self._connection.namespace)
        request.search_attributes[name] = choose("type", type, _TYPES)
        await self._connection.call(calls.ADD_SEARCH_ATTRIBUTES, request)

    async def remove(self, name: str) -> None:
        """Raises NotFound."""
        request = operator.RemoveSearchAttributesRequest(namespace=self._connection.namespace, search_attributes=[name])
        await self._connection.call(calls.REMOVE_SEARCH_ATTRIBUTES, request)

    async def types(self, *, built_in: bool = False) -> dict[str, str]:
        """The type of each custom attribute, by name. With `built_in`, also of those that every namespace has."""
        request = operator.ListSearchAttributesRequest(namespace=self._connection.namespace)
        reply = await self._connection.call(calls.LIST_SEARCH_ATTRIBUTES, request)
        found = {**reply.custom_attributes, **(reply.system_attributes if built_in else {})}
        return {name: TYPE_NAMES[kind] for name, kind in sorted(found.items())}

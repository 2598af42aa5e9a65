"""The WorkflowDefinitions that the operator has published, so that any client can start one by its name."""

import asyncio
import json
from functools import lru_cache, partial
from typing import NamedTuple

from temporalio.api.common.v1 import Payload
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_cluster.keys import ROOT, decode_segment, encode_segment
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store, prefix_range
from perdure_cluster.store.reader import read_pages
from perdure_model.definition import DefinitionSpec, referenced_definitions
from perdure_model.definition.start import checked_header, start_with_header
from perdure_model.resources.validation import InvalidResource, parse
from perdure_protocol.calls.resources import PUBLISH_DEFINITION
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.names import DEFINITION_HEADER
from perdure_protocol.proto import resources_pb2 as resources
from perdure_protocol.util.promise import Miss
from perdure_protocol.validation import check_name

PREFIX = ROOT + b"definitions/"

_MAX_PREPARED = 128
_MAX_QUICK_INPUT_BYTES = 16 << 10


class _Prepared(NamedTuple):
    spec: DefinitionSpec
    header: Payload


class DefinitionRegistry:
    def __init__(self, store: Store) -> None:
        self._published = DocumentStore(store, PREFIX, resources.PublishedDefinition)
        self._store = store
        self._is_synced = False
        self._prepared: dict[tuple[str, str], _Prepared] = {}
        self._published.subscribe(self._forget_prepared)

    async def run(self) -> None:
        await self._published.run()

    def register(self, handlers: Handlers) -> None:
        handlers.add(PUBLISH_DEFINITION, self._publish)

    async def names_in(self, namespace: str) -> list[str]:
        prefix = PREFIX + encode_segment(namespace) + b"/"
        pages = read_pages(self._store, prefix_range(prefix))
        return [decode_segment(item.key.removeprefix(prefix)) async for page in pages for item in page.items]

    def resolve(self, request: StartWorkflowExecutionRequest) -> None:
        """If the request's type names a definition, rewrites it to start that. Raises InvalidArgument or Miss."""
        if not self._is_synced:
            raise Miss(self._sync)
        name = request.workflow_type.name
        # Check the lengths first, since the encoding of keys is cached.
        check_name("namespace", request.namespace, required=False)
        check_name("workflow_type", name, required=False)
        if self._published.cached(request.namespace, name) is None or DEFINITION_HEADER in request.header.fields:
            return
        prepared = self._prepared.get((request.namespace, name))
        if prepared is None:
            raise Miss(partial(self._prepare, request))
        if prepared.spec.input_schema is not None or request.input.ByteSize() > _MAX_QUICK_INPUT_BYTES:
            # Checking this input may take too long for the event loop.
            raise Miss(partial(asyncio.to_thread, start_with_header, request, name, *prepared))
        start_with_header(request, name, *prepared)

    async def _prepare(self, request: StartWorkflowExecutionRequest) -> None:
        namespace, name, prepared = request.namespace, request.workflow_type.name, self._prepared
        # It may have been removed since `resolve` saw it.
        if (published := self._published.cached(namespace, name)) is None:
            return
        spec = _parsed(name, published.spec)
        others: dict[str, DefinitionSpec] = {}
        wanted = referenced_definitions(spec)
        for key in wanted:
            home, _, wanted_name = key.rpartition("/")
            published = self._published.cached(home or namespace, wanted_name)
            if published and key not in others and (not home or _is_shared(published.spec)):
                others[key] = _parsed(key, published.spec)
                wanted += referenced_definitions(others[key])
        header = await asyncio.to_thread(checked_header, name, spec, others)
        if len(prepared) >= _MAX_PREPARED:
            del prepared[next(iter(prepared))]
        prepared[namespace, name] = _Prepared(spec, header)
        await asyncio.to_thread(start_with_header, request, name, spec, header)

    def _forget_prepared(self) -> None:
        # A new dict, so that a header which is being made from the old definitions goes into the old one.
        self._prepared = {}

    async def _sync(self) -> None:
        await self._published.synced()
        self._is_synced = True

    async def _publish(self, request: resources.PublishDefinitionRequest) -> resources.PublishDefinitionResponse:
        definition = request.definition if request.HasField("definition") else None
        await self._published.update(request.namespace, request.name, change=lambda _: definition)
        return resources.PublishDefinitionResponse()


@lru_cache(maxsize=128)
def _parsed(name: str, spec: bytes) -> DefinitionSpec:
    try:
        return parse(DefinitionSpec, json.loads(spec))
    except (InvalidResource, ValueError, RecursionError) as invalid:
        raise InvalidArgument(f"The definition {name} is invalid: {invalid}") from None


def _is_shared(spec: bytes) -> bool:
    """Asked before the spec is parsed, so that no error tells of another namespace's private definition."""
    try:
        return json.loads(spec).get("shared") is True
    except (ValueError, RecursionError, AttributeError):
        return False

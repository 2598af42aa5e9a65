"""The WorkflowDefinitions that the operator has published, so that any client can start one by its name."""

import asyncio
import json
from functools import lru_cache, partial

from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_cluster.keys import ROOT
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store
from perdure_model.definition import DefinitionSpec, prepare_start, referenced_definitions
from perdure_model.resources.validation import InvalidResource, parse
from perdure_protocol.calls.resources import PUBLISH_DEFINITION
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.names import DEFINITION_HEADER
from perdure_protocol.proto import resources_pb2 as resources
from perdure_protocol.util.promise import Miss
from perdure_protocol.validation import check_name

PREFIX = ROOT + b"definitions/"


class DefinitionRegistry:
    def __init__(self, store: Store) -> None:
        self._published = DocumentStore(store, PREFIX, resources.PublishedDefinition)
        self._is_synced = False

    async def run(self) -> None:
        await self._published.run()

    def register(self, handlers: Handlers) -> None:
        handlers.add(PUBLISH_DEFINITION, self._publish)

    def resolve(self, request: StartWorkflowExecutionRequest) -> None:
        """If the request's type names a definition, has it rewritten to start that. Raises InvalidArgument or Miss."""
        if not self._is_synced:
            raise Miss(self._sync)
        name = request.workflow_type.name
        # Check the lengths first, since the encoding of keys is cached.
        check_name("namespace", request.namespace, required=False)
        check_name("workflow_type", name, required=False)
        if self._published.cached(request.namespace, name) is None or DEFINITION_HEADER in request.header.fields:
            return
        specs: dict[str, DefinitionSpec] = {}
        wanted = [name]
        for each in wanted:
            published = self._published.cached(request.namespace, each)
            if published and each not in specs:
                specs[each] = _parsed(each, published.spec)
                wanted += referenced_definitions(specs[each])
        raise Miss(partial(asyncio.to_thread, prepare_start, request, name, specs[name], specs))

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

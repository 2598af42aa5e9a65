"""Reconciles WorkflowDefinitions: checks each, and publishes it for clients that start it by name."""

import json
from dataclasses import replace

from perdure_operator.kubernetes.api import Key, Resource
from perdure_operator.kubernetes.context import Context
from perdure_operator.kubernetes.starting import descendants
from perdure_operator.kubernetes.verdict import Halt
from perdure_operator.kubernetes.work_queue import WorkQueue
from perdure_protocol.definition import DefinitionSpec, referenced_definitions
from perdure_protocol.proto.resources_pb2 import PublishDefinitionRequest
from perdure_protocol.resource_calls import PUBLISH_DEFINITION
from perdure_protocol.resources.checking import InvalidResource, check_in_thread
from perdure_protocol.resources.kinds import DEFINITION
from perdure_protocol.viewing.standing import Verdict


class Definitions:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._cache = context.cache
        # Those that run others as children, and so depend on them.
        self._parents: dict[Key, None] = {}
        self.queue = WorkQueue(DEFINITION.name, self._reconcile, context.background)
        self._cache.listen(DEFINITION, self._changed)

    def _changed(self, resource: Resource) -> None:
        self.queue.mark(resource.key)
        for parent in self._parents:
            if parent.namespace == resource.key.namespace:
                self.queue.mark(parent)

    async def _reconcile(self, key: Key) -> None:
        self._parents.pop(key, None)
        # Not from the cache, where a late list can put back one that was deleted.
        resource = await self._cache.fetch(DEFINITION, key)
        request = PublishDefinitionRequest(namespace=key.namespace, name=key.name)
        if resource is None or resource.deleting:
            await self._context.engine.call(PUBLISH_DEFINITION, request)
            if resource:
                await self._cache.release(resource)
            return
        resource = await self._cache.hold(resource)
        # An invalid one too, so that a start is refused and does not run the steps from before the edit.
        request.definition.spec = json.dumps(resource.spec, sort_keys=True).encode()
        await self._context.namespaces.ensure(key.namespace)
        await self._context.engine.call(PUBLISH_DEFINITION, request)
        await self._context.reporter.report(resource, await self._judge(resource), {})

    async def _judge(self, resource: Resource) -> Verdict:
        try:
            spec = await check_in_thread(DefinitionSpec, resource.spec)
            if referenced_definitions(spec):
                self._parents[resource.key] = None
            await descendants(self._cache, resource.key.namespace, spec)
        except InvalidResource as invalid:
            return Verdict(None, "InvalidSpec", str(invalid), stalled=True)
        except Halt as halt:
            return replace(halt.verdict, phase=None)
        return Verdict(None, "Valid", "The definition can run.", ready=True)

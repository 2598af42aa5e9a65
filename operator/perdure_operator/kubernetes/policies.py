"""Reconciles WorkflowPolicies and WorkflowAccessPolicies: each is one of the engine's policies."""

from perdure_operator.kubernetes.api import Key
from perdure_operator.kubernetes.context import Context
from perdure_operator.kubernetes.work_queue import WorkQueue
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.repair_calls import SET_POLICY
from perdure_protocol.resources.checking import InvalidResource, parse
from perdure_protocol.resources.kinds import Kind
from perdure_protocol.resources.policy import SPECS, policy_request
from perdure_protocol.viewing.standing import Verdict


class Policies:
    """A finalizer holds a deleted one until the engine has dropped it, however long the operator is away."""

    def __init__(self, context: Context, kind: Kind) -> None:
        self._context = context
        self._cache = context.cache
        self._kind = kind
        self.queue = WorkQueue(kind.name, self._reconcile, context.background)
        self._cache.listen(kind, lambda resource: self.queue.mark(resource.key))

    async def _reconcile(self, key: Key) -> None:
        engine, kind = self._context.engine, self._kind.name
        # Not from the cache, where a late list can put back one that was deleted.
        resource = await self._cache.fetch(self._kind, key)
        await self._context.namespaces.ensure(key.namespace)
        if resource is None or resource.deleting:
            await engine.call(SET_POLICY, policy_request(kind, *key, None))
            if resource:
                await self._cache.release(resource)
            return
        resource = await self._cache.hold(resource)
        try:
            await engine.call(SET_POLICY, policy_request(kind, *key, parse(SPECS[kind], resource.spec)))
            verdict = Verdict(None, "Applied", "The engine applies the policy.", ready=True)
        except (InvalidResource, InvalidArgument) as invalid:
            verdict = Verdict(None, "InvalidSpec", f"Its last valid form, if any, still holds. {invalid}", stalled=True)
        await self._context.reporter.report(resource, verdict, {})

"""What a namespace's policies make of a client's call: its rate limit, and who may use which workflows."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from temporalio.api.enums.v1 import ResourceExhaustedCause, ResourceExhaustedScope
from temporalio.api.errordetails.v1 import ResourceExhaustedFailure

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_cluster.registry.policies import PolicyRegistry
from perdure_operator.frontend.auth.workflow_types import WorkflowTypeAuthorizer
from perdure_protocol.endpoint import Call, Handlers, caller
from perdure_protocol.errors import ResourceExhausted
from perdure_protocol.rbac import MANAGE_POLICIES, POLL


class PolicyEnforcer:
    """Workers' calls pass, so that open runs go on, and so do the server's own, and those that change a policy."""

    def __init__(self, policies: PolicyRegistry, namespaces: NamespaceRegistry) -> None:
        self._policies = policies
        self._namespaces = namespaces
        self._now = asyncio.get_running_loop().time
        # For each namespace: when the requests taken so far would have ended, had they come at the limit's rate.
        self._busy_until: dict[str, float] = {}

    def guard(self, handlers: Handlers) -> None:
        """Call it once every handler has been added."""
        unguarded = Handlers()
        for call in handlers.calls():
            unguarded.add(call, handlers.handler(call))
        for call in handlers.calls():
            is_exempt = POLL in call.permissions or MANAGE_POLICIES in call.permissions
            if "namespace" in call.request.DESCRIPTOR.fields_by_name and not is_exempt:
                handlers.add(call, self._guarded(call, unguarded))

    def _guarded(self, call: Call[Any, Any], unguarded: Handlers) -> Callable[[Any], Awaitable[Any]]:
        handler = unguarded.handler(call)

        def guarded(request: Any) -> Awaitable[Any]:
            if (who := caller.get()) is None:
                return handler(request)
            rules = self._policies.rules(request.namespace)
            self._count(request.namespace, rules.limits.requests_per_second)
            if rules.has_type_acl and who.name:
                return WorkflowTypeAuthorizer(unguarded, request.namespace, rules, who).call(call, request)
            return handler(request)

        return guarded

    def _count(self, namespace: str, rate: int) -> None:
        """A second's worth may come at once."""
        now, busy_until = self._now(), self._busy_until.get(namespace)
        if busy_until is None:
            # Made-up names must not fill memory.
            if self._namespaces.cached(namespace):
                self._busy_until[namespace] = now + 1 / rate
        elif (busy_until := max(busy_until, now) + 1 / rate) <= now + 1:
            self._busy_until[namespace] = busy_until
        else:
            raise ResourceExhausted(
                f"The namespace {namespace} has reached its limit of {rate} requests a second.",
                ResourceExhaustedFailure(
                    cause=ResourceExhaustedCause.RESOURCE_EXHAUSTED_CAUSE_RPS_LIMIT,
                    scope=ResourceExhaustedScope.RESOURCE_EXHAUSTED_SCOPE_NAMESPACE,
                ),
            )

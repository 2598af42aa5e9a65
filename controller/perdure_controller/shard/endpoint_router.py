"""Where a Nexus endpoint leads, and whether a namespace may call an operation there."""

from temporalio.api.nexus.v1 import Endpoint

from perdure_cluster.registry.endpoints import EndpointRegistry
from perdure_cluster.registry.policies import PolicyRegistry
from perdure_controller.machine.state import Endpoints


class EndpointRouter(Endpoints):
    def __init__(self, endpoints: EndpointRegistry, policies: PolicyRegistry) -> None:
        self._endpoints = endpoints.documents
        self._policies = policies

    def find(self, name: str) -> Endpoint | None:
        return self._endpoints.cached(name)

    def allows(self, caller: str, namespace: str, name: str) -> bool:
        return caller == namespace or self._policies.rules(namespace).allows_namespace(caller, "nexus", name)

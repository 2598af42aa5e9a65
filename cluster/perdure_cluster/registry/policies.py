"""The registry of namespace policies, which are stored as documents and cached in each process as merged rules."""

from collections import defaultdict

from perdure_cluster.keys import ROOT
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store
from perdure_protocol.policy_rules import PolicyRules
from perdure_protocol.proto.policy_pb2 import Policy

_DEFAULTS = PolicyRules()


class PolicyRegistry:
    def __init__(self, store: Store) -> None:
        self.documents = DocumentStore(store, ROOT + b"policies/", Policy)
        self._rules: dict[str, PolicyRules] = {}
        self.documents.subscribe(self._merge)

    def rules(self, namespace: str) -> PolicyRules:
        return self._rules.get(namespace, _DEFAULTS)

    def _merge(self) -> None:
        by_namespace = defaultdict(list)
        for policy in self.documents.cached_all():
            by_namespace[policy.namespace].append(policy)
        self._rules = {namespace: PolicyRules(policies) for namespace, policies in by_namespace.items()}

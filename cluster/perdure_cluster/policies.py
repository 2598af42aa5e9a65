"""The namespaces' policies, kept in the store and followed into each process's memory."""

from collections import defaultdict

from perdure_cluster.documents import Documents
from perdure_cluster.keys import ROOT
from perdure_cluster.store import Store
from perdure_protocol.proto.policy_pb2 import Policy
from perdure_protocol.rules import Rules

_DEFAULTS = Rules()


class Policies:
    def __init__(self, store: Store) -> None:
        self.documents = Documents(store, ROOT + b"policies/", Policy)
        self._rules: dict[str, Rules] = {}
        self.documents.subscribe(self._merge)

    def rules(self, namespace: str) -> Rules:
        return self._rules.get(namespace, _DEFAULTS)

    def _merge(self) -> None:
        by_namespace = defaultdict(list)
        for policy in self.documents.cached_all():
            by_namespace[policy.namespace].append(policy)
        self._rules = {namespace: Rules(policies) for namespace, policies in by_namespace.items()}

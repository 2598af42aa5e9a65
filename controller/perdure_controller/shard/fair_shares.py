"""Refuses the starts and signals of a namespace that is past its budget, so that the store has room for the others."""

import logging

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_cluster.store.space import START_LIMIT, SpaceMonitor
from perdure_controller.storage.budgets import Budgets
from perdure_controller.storage.namespace_usage import NamespaceUsage
from perdure_protocol.limits import MIB
from perdure_protocol.names import DEFAULT_NAMESPACE

log = logging.getLogger(__name__)

# The default budget is a multiple of the room that is left for starts, so the largest namespace stops first. One that
# grows alone stops at 62% of the capacity. The floor keeps small namespaces going once there is no such room.
_SHARE_OF_ROOM_TO_START_LIMIT = 8
_FLOOR_OF_CAPACITY = 1 / 64
# A large namespace's open runs may take the store past the start limit. They are held back at the first of these
# fractions of the capacity, and the other namespaces may start workflows up to the second.
_CROWDING_WRITE_LIMIT = 0.75
_CROWDED_START_LIMIT = 0.8
_CROWDING_SHARE_OF_USED = 1 / 3


class FairShares:
    def __init__(
        self, usage: NamespaceUsage, space: SpaceMonitor, budgets: Budgets, namespaces: NamespaceRegistry
    ) -> None:
        self.usage = usage
        self._space = space
        self._budgets = budgets
        self._namespaces = namespaces
        # As of the last tick.
        self.over_budget: set[str] = set()

    def budget(self, namespace: str, used: int) -> float:
        """`used` is the store's total."""
        if budget := self._budgets.of(namespace):
            return budget.bytes_of(self._space.capacity)
        return self._default_budget(used) if self._has_neighbours(namespace) else self._space.capacity

    def why_refused(self, namespace: str, used: int) -> str:
        """Empty if the namespace is within its budget."""
        size = self.usage.totals.get(namespace, 0)
        if size <= (budget := self.budget(namespace, used)):
            return ""
        if not self._budgets.of(namespace):
            # The room may be taken by old revisions.
            self._space.reclaim()
        return (
            f"Namespace {namespace} has used its budget of storage ({size / MIB:.1f} of {budget / MIB:.1f} MiB), "
            "so its new workflows, signals and updates are refused. "
            "Purge its runs, shorten their retention, or ask the installation's operator for a larger budget."
        )

    def is_crowded_out(self, namespace: str, used: int) -> bool:
        """Whether another namespace is what took the store past the start limit, and there is still room for this."""
        if self._space.alarmed or used >= self._space.capacity * _CROWDED_START_LIMIT:
            return False
        size = self.usage.totals.get(namespace, 0)
        largest = max(self.usage.totals.values(), default=0)
        return size < largest and largest >= used * _CROWDING_SHARE_OF_USED

    def is_crowding(self, namespace: str, used: int) -> bool:
        """Whether the namespace's open runs must stop growing, to leave the others any room."""
        if used < self._space.capacity * _CROWDING_WRITE_LIMIT:
            return False
        return self.usage.totals.get(namespace, 0) > max(self.budget(namespace, used), used * _CROWDING_SHARE_OF_USED)

    async def tick(self) -> None:
        await self.usage.shared.listed.wait()
        self.usage.follow()
        used = self._space.used()
        reasons = {name: reason for name in self.usage.totals if (reason := self.why_refused(name, used))}
        for namespace in sorted(reasons.keys() - self.over_budget):
            log.warning("%s", reasons[namespace])
        self.over_budget = set(reasons)
        if not self._space.alarmed:
            await self.usage.share(self._largest_budget)

    def budgets(self) -> dict[str, float]:
        used = self._space.used()
        return {name: self.budget(name, used) for name in {*self.usage.totals, *self._budgets.named}}

    async def measure(self) -> None:
        await self.usage.measure(is_urgent=lambda: bool(self.over_budget))

    def _largest_budget(self, namespace: str) -> float:
        budget = self._budgets.of(namespace)
        return budget.bytes_of(self._space.capacity) if budget else self._space.capacity

    def _default_budget(self, used: int) -> float:
        capacity = self._space.capacity
        share = (capacity * START_LIMIT - used) * _SHARE_OF_ROOM_TO_START_LIMIT
        return min(max(share, capacity * _FLOOR_OF_CAPACITY), capacity)

    def _has_neighbours(self, namespace: str) -> bool:
        """Every installation has the default namespace, so that one counts only if it keeps something."""
        has_idle_default = namespace != DEFAULT_NAMESPACE and DEFAULT_NAMESPACE not in self.usage.totals
        return self._namespaces.cached_count() > 1 + has_idle_default

"""Each target's unfinished WorkflowSignals, in the order of their creation."""

import asyncio

from perdure_operator.kubernetes.api import Key, Resource, nanoseconds_at
from perdure_operator.kubernetes.cache import Cache
from perdure_protocol.resources.kinds import SIGNAL


def target_of(signal: Resource) -> Key:
    return Key(signal.key.namespace, signal.spec.get("workflowId") or signal.spec["executionRef"]["name"])


def created_at(signal: Resource) -> int:
    return nanoseconds_at(signal.metadata["creationTimestamp"])


class Lines:
    """The watch can bring a later signal before an earlier one, so a signal joins its line once a list has shown it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._by_target: dict[Key, set[Key]] = {}
        # By namespace, the uids in its last list.
        self._listed: dict[str, set[str]] = {}
        self._listing = asyncio.Lock()

    def note(self, signal: Resource) -> None:
        self._by_target.setdefault(target_of(signal), set()).add(signal.key)

    async def of(self, target: Key) -> list[Resource]:
        async with self._listing:
            if not all(map(self._has_joined, self._cached(target))):
                await self._list(target.namespace)
        return sorted(filter(self._has_joined, self._cached(target)), key=_place_in_line)

    def tidy(self, target: Key) -> None:
        if not self._cached(target):
            self._by_target.pop(target, None)

    def _cached(self, target: Key) -> list[Resource]:
        keys = self._by_target.get(target, set())
        found = [each for key in keys if (each := self._cache.get(SIGNAL, key)) and target_of(each) == target]
        keys.intersection_update(each.key for each in found)
        return found

    def _has_joined(self, signal: Resource) -> bool:
        listed = self._listed.get(signal.key.namespace)
        return listed is not None and ("phase" in signal.status or signal.uid in listed)

    async def _list(self, namespace: str) -> None:
        # After the first list, any signal with a status got it here, so those that wait need not be read again.
        listed = await self._cache.api.list_unfinished(SIGNAL, namespace, only_new=namespace in self._listed)
        self._listed[namespace] = {self._cache.saw(each).uid for each in listed}


def _place_in_line(signal: Resource) -> tuple[int, int]:
    return created_at(signal), int(signal.status.get("sequence", signal.version))

"""Each target's unfinished WorkflowSignals, in the order of their creation."""

import asyncio
import heapq
from collections.abc import Iterator
from typing import NamedTuple

from perdure_model.resources.kinds import SIGNAL
from perdure_operator.kube.api import Resource, ResourceKey, nanoseconds_at
from perdure_operator.kube.cache import ResourceCache


def target_of(signal: Resource) -> ResourceKey:
    return ResourceKey(signal.key.namespace, signal.spec.get("workflowId") or signal.spec["executionRef"]["name"])


def names_by_id(signal: Resource) -> bool:
    """Whether the signal names its target by workflow id, and not by WorkflowExecution."""
    return bool(signal.spec.get("workflowId"))


def created_at(signal: Resource) -> int:
    return nanoseconds_at(signal.metadata["creationTimestamp"])


class QueuedSignal(NamedTuple):
    """An entry of a SignalQueue. Entries sort in delivery order."""

    created_at: int
    sequence: int
    # How many signals the operator had seen before this one.
    arrival: int
    key: ResourceKey
    uid: str


class SignalQueue:
    """One target's signals. Tracks which are due for reconciling, so that a waiting signal costs nothing."""

    def __init__(self, cache: ResourceCache) -> None:
        self._cache = cache
        # The distinct values of `names_by_id` among the signals.
        self.naming_modes: set[bool] = set()
        self.newest_created_at = 0
        self._by_uid: dict[str, QueuedSignal] = {}
        self._heap: list[QueuedSignal] = []
        self._due: dict[QueuedSignal, None] = {}
        self._expiries: list[tuple[int, QueuedSignal]] = []
        self._target_state: object = None

    def add(self, signal: Resource, arrival: int) -> None:
        entry = self._by_uid.get(signal.uid)
        if entry is None:
            sequence = int(signal.status.get("sequence", signal.version))
            entry = QueuedSignal(created_at(signal), sequence, arrival, signal.key, signal.uid)
            self._by_uid[signal.uid] = entry
            heapq.heappush(self._heap, entry)
            self.naming_modes.add(names_by_id(signal))
            self.newest_created_at = max(self.newest_created_at, entry.created_at)
        self._due[entry] = None

    def set_target_state(self, state: object) -> None:
        """Every signal becomes due when the target starts or ends."""
        if state != self._target_state:
            self._target_state = state
            self._due = dict.fromkeys(self._heap)

    def add_expiry(self, entry: QueuedSignal, expiry: int) -> None:
        heapq.heappush(self._expiries, (expiry, entry))

    def first(self) -> tuple[QueuedSignal, Resource] | None:
        while self._heap:
            if signal := self._unfinished(self._heap[0]):
                return self._heap[0], signal
            gone = heapq.heappop(self._heap)
            del self._by_uid[gone.uid]
            self._due.pop(gone, None)
        return None

    def due(self, now: int) -> Iterator[tuple[QueuedSignal, Resource]]:
        """Yields the new, changed and expired signals. A signal stays due if the caller stops or raises on it."""
        while self._expiries and self._expiries[0][0] < now:
            self._due[heapq.heappop(self._expiries)[1]] = None
        for entry in list(self._due):
            if signal := self._unfinished(entry):
                yield entry, signal
            self._due.pop(entry, None)

    def _unfinished(self, entry: QueuedSignal) -> Resource | None:
        signal = self._cache.get(SIGNAL, entry.key)
        return signal if signal and signal.uid == entry.uid and not signal.finished else None


class SignalQueues:
    def __init__(self, cache: ResourceCache) -> None:
        self._cache = cache
        self.by_target: dict[ResourceKey, SignalQueue] = {}
        self.arrivals = 0
        # For each namespace, the number of arrivals when its last list began.
        self._listed: dict[str, int] = {}
        self._listing = asyncio.Lock()

    def add(self, signal: Resource) -> None:
        target = target_of(signal)
        if target not in self.by_target:
            self.by_target[target] = SignalQueue(self._cache)
        self.by_target[target].add(signal, self.arrivals)
        self.arrivals += 1

    def knows_all_before(self, entry: QueuedSignal) -> bool:
        """The watch can deliver a later signal before an earlier one. Only a list shows that none is missing."""
        return entry.arrival < self._listed.get(entry.key.namespace, 0)

    async def list_all_before(self, entry: QueuedSignal) -> None:
        async with self._listing:
            if self.knows_all_before(entry):
                return
            namespace, arrivals = entry.key.namespace, self.arrivals
            # After the first list, the cache has every signal that has a status, so only new ones are listed.
            for signal in await self._cache.api.list_unfinished(SIGNAL, namespace, only_new=namespace in self._listed):
                self._cache.upsert(signal)
            self._listed[namespace] = arrivals

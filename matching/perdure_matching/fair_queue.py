"""A priority queue of tasks with weighted fairness between keys, and the pollers that wait on it."""

import heapq
import itertools
from typing import Generic, NamedTuple, Protocol, TypeVar

from perdure_protocol.conversions import priority_key
from perdure_protocol.proto.roles_pb2 import Partition, Task

OfferKey = tuple[str, int, int, str, int]


class Offer(NamedTuple):
    partition: Partition
    task: Task

    @property
    def key(self) -> OfferKey:
        task = self.task
        return task.run_id, task.scheduled_event_id, task.attempt, task.query_id, priority_key(task.priority)


class Poller(Protocol):
    @property
    def worker_key(self) -> str: ...


Waiting = TypeVar("Waiting", bound=Poller)


class FairQueue(Generic[Waiting]):
    """Orders tasks by priority, then by weighted fair queueing among fairness keys, then by arrival."""

    def __init__(self) -> None:
        self.poller_count = 0
        # Workers are served round-robin, however many polls each has open. A worker's oldest poll goes first.
        self._by_worker: dict[str, dict[Waiting, None]] = {}
        self._heap: list[tuple[int, float, int, Offer]] = []
        self._arrivals = itertools.count()
        # A fairness key's tasks are spaced 1 / weight apart in virtual time.
        self._virtual_time = 0.0
        self._last_due: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._heap)

    def push(self, offer: Offer) -> None:
        priority = offer.task.priority
        key = priority.fairness_key
        weight = max(priority.fairness_weight or 1, 0.001)
        due = max(self._last_due.get(key, 0), self._virtual_time) + 1 / weight
        self._last_due[key] = due
        rank = 0 if offer.task.query_id else priority_key(priority)
        heapq.heappush(self._heap, (rank, due, next(self._arrivals), offer))

    def pop(self) -> Offer:
        _, due, _, offer = heapq.heappop(self._heap)
        self._virtual_time = max(self._virtual_time, due)
        if not self._heap:
            self._last_due.clear()
        return offer

    def take_all(self) -> list[Offer]:
        return [self.pop() for _ in range(len(self._heap))]

    def pollers(self) -> list[Waiting]:
        return [poller for waiting in self._by_worker.values() for poller in waiting]

    def add_poller(self, poller: Waiting) -> None:
        self._by_worker.setdefault(poller.worker_key, {})[poller] = None
        self.poller_count += 1

    def remove_poller(self, poller: Waiting) -> None:
        waiting = self._by_worker[poller.worker_key]
        del waiting[poller]
        self.poller_count -= 1
        if not waiting:
            del self._by_worker[poller.worker_key]

    def next_poller(self) -> Waiting:
        """The poller stays in the queue, and its worker moves to the back of the round."""
        worker_key = next(iter(self._by_worker))
        waiting = self._by_worker[worker_key] = self._by_worker.pop(worker_key)
        return next(iter(waiting))

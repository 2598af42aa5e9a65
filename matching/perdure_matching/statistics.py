"""A partition's recent task rates and pollers, for DescribeTaskQueue."""

from collections.abc import Callable

from temporalio.api.taskqueue.v1 import PollerInfo

_RATE_SECONDS = 30
_POLLER_SECONDS = 300
_MAX_POLLERS = 1000


class Rate:
    """Events per second over the last `_RATE_SECONDS`."""

    def __init__(self, time: Callable[[], float]) -> None:
        self._time = time
        self._by_second: dict[int, int] = {}
        self.total = 0

    def count(self) -> None:
        second = int(self._time())
        if second not in self._by_second:
            self._by_second = self._recent() | {second: 0}
        self._by_second[second] += 1
        self.total += 1

    def per_second(self) -> float:
        return sum(self._recent().values()) / _RATE_SECONDS

    def _recent(self) -> dict[int, int]:
        since = self._time() - _RATE_SECONDS
        return {second: count for second, count in self._by_second.items() if second > since}


class Statistics:
    def __init__(self, time: Callable[[], float]) -> None:
        self.added = Rate(time)
        self.dispatched = Rate(time)
        # In nanoseconds since the epoch.
        self.last_poll_at = 0
        self._time = time
        self._pollers: dict[str, tuple[float, PollerInfo]] = {}

    def observe_poller(self, identity: str, describe: Callable[[], PollerInfo]) -> None:
        now = self._time()
        known = self._pollers.get(identity)
        if known is None or now - known[0] > 1:
            self._pollers.pop(identity, None)
            info = describe()
            self._pollers[identity] = (now, info)
            self.last_poll_at = info.last_access_time.ToNanoseconds()
            if len(self._pollers) > _MAX_POLLERS:
                del self._pollers[next(iter(self._pollers))]

    def forget_poller(self, identity: str) -> None:
        self._pollers.pop(identity, None)

    def pollers(self) -> list[PollerInfo]:
        return [info for seen, info in self._pollers.values() if self._time() - seen < _POLLER_SECONDS]

"""Keeps etcd from filling: watches how full it is, and decides when to do upkeep and when to refuse new workflows.

etcd holds its quota against the size of a member's file. A file past the quota raises an alarm, and then every put
fails until that is cleared.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from temporalio.api.enums.v1 import ResourceExhaustedCause, ResourceExhaustedScope
from temporalio.api.errordetails.v1 import ResourceExhaustedFailure

from perdure_cluster.etcd import upkeep
from perdure_cluster.etcd.quota import read_quota
from perdure_cluster.etcd.store import EtcdStore
from perdure_cluster.store import GuardFailed, StoreFull, StoreUnavailable
from perdure_protocol.background import repeat
from perdure_protocol.errors import ResourceExhausted
from perdure_protocol.limits import MIB

log = logging.getLogger(__name__)

# Shares of the quota. What lies above the first is for open runs to finish in.
_REFUSE_ABOVE = 0.7
_CLEAR_ALARM_BELOW = 0.95
_LEAST_GROWTH = 0.02
_STORED_PER_WRITTEN = 1.5

_ETCD_DEFAULT_QUOTA = 2 << 30
_FASTEST_BYTES_PER_SECOND = 200 * MIB
_SHORTEST_PAUSE = 0.1
# Well within a lease. On an idle host, measuring is what replaces a lapsed login, which recent etcd asks of a renewal.
_LONGEST_PAUSE = 1
_QUOTA_SECONDS = 5
_COMPACTIONS_PER_WINDOW = 5
# Upkeep that may free nothing is followed by a rest of this many times its own length.
_REST_FACTOR = 20
_SHORTEST_REST = 2


class _Sample(NamedTuple):
    at: float
    revision: int


class Space:
    """Any number of hosts may run one. Sizes are those of the fullest member that answers."""

    def __init__(self, store: EtcdStore, quota_bytes: int | None = None, keep_seconds: float = 300) -> None:
        self.used_bytes = self.file_bytes = 0
        self.quota_bytes = quota_bytes or _ETCD_DEFAULT_QUOTA
        self._store = store
        self._asks_quota = not quota_bytes
        self._keep_seconds = keep_seconds
        self._now = asyncio.get_running_loop().time
        self._alarmed = self._was_refusing = False
        self._revision = 0
        # The store's count of bytes at the last two measurements: etcd's own figure lags its writes.
        self._written = deque([store.written_bytes], maxlen=2)
        self._samples: deque[_Sample] = deque()
        # The least in use since old revisions were last dropped.
        self._low_water = 0
        self._resting_until = 0.0
        self._measured = asyncio.Event()

    @property
    def refusing(self) -> bool:
        return self._alarmed or self._likely_use() >= self.quota_bytes * _REFUSE_ABOVE

    def _likely_use(self) -> int:
        """A burst can fill what is left between two measurements, so what this host has written since counts too."""
        return self.used_bytes + int((self._store.written_bytes - self._written[0]) * _STORED_PER_WRITTEN)

    def check(self) -> None:
        """Raises if there is no room for a new workflow."""
        if self.refusing:
            raise ResourceExhausted(
                f"etcd is nearly full ({self._likely_use() // MIB} of {self.quota_bytes // MIB} MiB), so new "
                "workflows are refused while open ones go on. "
                "Purge runs, shorten their retention, or raise etcd's quota.",
                ResourceExhaustedFailure(
                    cause=ResourceExhaustedCause.RESOURCE_EXHAUSTED_CAUSE_PERSISTENCE_STORAGE_LIMIT,
                    scope=ResourceExhaustedScope.RESOURCE_EXHAUSTED_SCOPE_SYSTEM,
                ),
            )

    async def run(self) -> None:
        # Apart, so that measuring goes on through a slow compaction or defragmentation.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_keep_trying("reach etcd", self._watch))
            tasks.create_task(_keep_trying("compact etcd", self._compact))
            tasks.create_task(_keep_trying("defragment etcd", self._shrink, _SHORTEST_REST / 4))
            if self._asks_quota:
                tasks.create_task(self._follow_quota())

    async def _follow_quota(self) -> None:
        settled = False
        while True:
            if quota := await read_quota(self._store.addresses, self._store.tls):
                self.quota_bytes, settled = quota, True
            elif self._revision and not settled:
                settled = True
                log.warning("etcd's /metrics gives no quota. If it is not %d, give --etcd-quota.", self.quota_bytes)
            await asyncio.sleep(_QUOTA_SECONDS)

    async def _watch(self) -> None:
        written = self._store.written_bytes
        await self._measure()
        self._written.append(written)
        self._measured.set()
        if self.refusing != self._was_refusing:
            self._was_refusing = self.refusing
            state = "refused" if self.refusing else "taken again"
            log.warning("etcd uses %d of %d bytes: new workflows are %s", self.used_bytes, self.quota_bytes, state)
        # In short naps, since the quota may turn out to be smaller than was thought.
        began = self._now()
        await asyncio.sleep(_SHORTEST_PAUSE)
        while self._now() - began < min(self._seconds_to_fill() / 4, _LONGEST_PAUSE):
            await asyncio.sleep(_SHORTEST_PAUSE)

    def _seconds_to_fill(self) -> float:
        return (self.quota_bytes * _REFUSE_ABOVE - self.used_bytes) / _FASTEST_BYTES_PER_SECOND

    async def _measure(self) -> None:
        answers = (await upkeep.statuses(self._store)).values()
        self.file_bytes = max(each.dbSize for each in answers)
        self.used_bytes = max(each.dbSizeInUse for each in answers)
        self._alarmed = any("NOSPACE" in error for each in answers for error in each.errors)
        self._revision = min(each.header.revision for each in answers)
        self._low_water = min(self._low_water or self.used_bytes, self.used_bytes)

    async def _compact(self) -> None:
        """Keeps `keep_seconds` of revisions, for watches to resume from, or none once they take room that is needed."""
        await self._measured.wait()
        self._measured.clear()
        now, samples = self._now(), self._samples
        room = max((self.quota_bytes * _REFUSE_ABOVE - self._low_water) / 4, self.quota_bytes * _LEAST_GROWTH)
        if self._alarmed:
            await self._recover()
        elif self.used_bytes - self._low_water > room or (self.refusing and now >= self._resting_until):
            await upkeep.drop_revisions_before(self._store, self._revision)
            await upkeep.count_freed_pages(self._store)
            self._low_water = self.used_bytes
            self._resting_until = self._now() + max((self._now() - now) * _REST_FACTOR, _SHORTEST_REST / 2)
            samples.clear()
        elif not samples or now - samples[-1].at >= self._keep_seconds / _COMPACTIONS_PER_WINDOW:
            samples.append(_Sample(now, self._revision))
            if now - samples[0].at >= self._keep_seconds:
                await upkeep.drop_revisions_before(self._store, samples.popleft().revision)

    async def _shrink(self) -> None:
        """The lock is kept through the rest, so that the other hosts rest too."""
        if self._alarmed or self.file_bytes < self.quota_bytes * _REFUSE_ABOVE:
            return
        with contextlib.suppress(GuardFailed, StoreFull):
            async with upkeep.defragmenting_lock(self._store):
                await asyncio.sleep(await self._defragment(keep_serving=True))

    async def _recover(self) -> None:
        """No lock can be taken under the alarm. Hosts that do this at once go through the members in one order."""
        await upkeep.drop_revisions_before(self._store, self._revision)
        rest = await self._defragment(keep_serving=False)
        if self.file_bytes >= self.quota_bytes * _CLEAR_ALARM_BELOW:
            log.error("etcd is full of data that is still in use. Raise its quota, or purge finished runs.")
            await asyncio.sleep(rest)
        elif self._alarmed:
            await upkeep.clear_space_alarms(self._store)
            log.warning("etcd had run out of space, and takes writes again")

    async def _defragment(self, *, keep_serving: bool) -> float:
        """Returns how long to rest."""
        began = self._now()
        await upkeep.defragment(self._store, keep_serving=keep_serving)
        await self._measure()
        return max((self._now() - began) * _REST_FACTOR, _SHORTEST_REST)


async def _keep_trying(purpose: str, step: Callable[[], Awaitable[None]], pause: float = 0) -> None:
    """Says once for each outage why the step fails. A wrong address or a missing right would else go unseen."""
    failing = False

    async def attempt() -> None:
        nonlocal failing
        try:
            await step()
        except StoreUnavailable as error:
            if not failing:
                log.warning("Cannot %s: %s", purpose, error)
            failing = True
            raise
        failing = False

    await repeat(attempt, pause)

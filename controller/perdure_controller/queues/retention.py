"""With no database, packs runs soon after they close, and removes them when their retention ends.

The index of closed runs is compared with the current policy, so a changed retention applies to earlier runs too.
"""

import asyncio
import contextlib
import logging
import math

from perdure_cluster.keys import decode_segment
from perdure_cluster.registry.namespaces import DEFAULT_RETENTION, Namespace, NamespaceRegistry
from perdure_cluster.registry.policies import PolicyRegistry
from perdure_cluster.store.interface import Put, Range, Store
from perdure_cluster.store.reader import BatchedReader
from perdure_cluster.store.space import SpaceMonitor
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.index_scan import first_of_each, group_of
from perdure_controller.storage.layout import CLOSED, PACKED, parse_run_name, parse_time, time_key
from perdure_controller.storage.values import ALREADY_PACKED
from perdure_protocol import calls
from perdure_protocol.conversions import duration_ns
from perdure_protocol.endpoint import Routes
from perdure_protocol.errors import FailedPrecondition, NotFound, ResourceExhausted
from perdure_protocol.limits import MIB
from perdure_protocol.proto.roles_pb2 import ApplyRetentionRequest

log = logging.getLogger(__name__)

_RUN_CONCURRENCY = 128
_ROOM_PER_PACKED_RUN = MIB
_PAGES_PER_TURN = 40
_MIN_PAUSE = 1
_MAX_PAUSE = 60
_PAUSE_PER_SCAN_SECOND = 10


def retention_of(namespace: Namespace, status: int, policies: PolicyRegistry) -> int:
    default = duration_ns(namespace.retention) or duration_ns(DEFAULT_RETENTION)
    return policies.rules(namespace.name).retention(status, default)


class RetentionQueue:
    """A group is the closed runs of one namespace and status, in order of closing."""

    def __init__(
        self,
        runs: Runs,
        store: Store,
        reader: BatchedReader,
        namespaces: NamespaceRegistry,
        policies: PolicyRegistry,
        routes: Routes,
        space: SpaceMonitor,
    ) -> None:
        self._space = space
        self._runs = runs
        self._store = store
        self._reader = reader
        self._namespaces = namespaces
        self._policies = policies
        self._routes = routes
        # Where each group's last turn stopped, so that runs which cannot be removed yet do not hold up the rest.
        self._resume_at: dict[bytes, bytes] = {}

    async def sweep(self) -> None:
        now_in_seconds = asyncio.get_running_loop().time
        began, behind = now_in_seconds(), False
        groups = [oldest async for oldest in first_of_each(self._reader, CLOSED, 2)]
        # etcd counts every key of a range, whatever the limit, so this scan costs more as closed runs pile up.
        pause = min(max((now_in_seconds() - began) * _PAUSE_PER_SCAN_SECOND, _MIN_PAUSE), _MAX_PAUSE)
        for oldest in groups:
            group = group_of(oldest.key, CLOSED, 2)
            namespace, status = map(decode_segment, group[len(CLOSED) : -1].split(b"/"))
            if self._runs.cache.owns(self._runs.tuning.shard_of(namespace, status)):
                now = self._runs.clock.now()
                pack_before = now - self._runs.tuning.pack_after
                settings = await self._namespaces.of_stored_runs(namespace)
                expired_before = now - retention_of(settings, int(status), self._policies)
                if parse_time(oldest.key) < expired_before and await self._expire(group, expired_before):
                    behind = True
                elif parse_time(oldest.key) < pack_before:
                    # A store with no room to pack must still get to the groups that have expired.
                    with contextlib.suppress(ResourceExhausted):
                        for _ in range(math.ceil(pause)):
                            if not await self._pack(group, pack_before):
                                break
        if not behind:
            await asyncio.sleep(pause)

    async def _expire(self, group: bytes, before: int) -> bool:
        """Returns whether more runs have expired."""
        start = self._resume_at.pop(group, group)
        for _ in range(_PAGES_PER_TURN):
            (page,) = await self._reader.read(Range(start, group + time_key(before), _RUN_CONCURRENCY))
            await asyncio.gather(*(self._apply_retention(item.key, expired=True) for item in page.items))
            if page.total == len(page.items):
                return False
            start = page.items[-1].key + b"\0"
        self._resume_at[group] = start
        return True

    async def _pack(self, group: bytes, before: int) -> bool:
        """Packs a page of runs, and returns whether more are due. Packing only saves space, so it may fall behind."""
        mark = PACKED + group[len(CLOSED) :]
        (found,) = await self._reader.read(Range(mark))
        since = int(found.items[0].value) + 1 if found.items else 0
        # A pack is a second copy of its records until the store is compacted, so a page must fit in the room left.
        count = min(int(self._space.room(self._space.used()) // _ROOM_PER_PACKED_RUN), _RUN_CONCURRENCY)
        if since >= before or count < 1:
            return False
        (page,) = await self._reader.read(Range(group + time_key(since), group + time_key(before), count))
        if page.items:
            unpacked = [item.key for item in page.items if item.value != ALREADY_PACKED]
            await asyncio.gather(*(self._apply_retention(key, expired=False) for key in unpacked))
            await self._store.commit([Put(mark, b"%d" % parse_time(page.items[-1].key))])
        return page.total > len(page.items)

    async def _apply_retention(self, key: bytes, *, expired: bool) -> None:
        name = parse_run_name(key)
        request = ApplyRetentionRequest(**name._asdict(), expired=expired)
        try:
            await self._routes.history(name.namespace, name.workflow_id).call(calls.APPLY_RETENTION, request)
        except (NotFound, FailedPrecondition) as error:
            log.debug("Run %s was left as it is: %s", name.run_id, error)
        except ResourceExhausted:
            # A workflow that waits for room must not stop the expiry of others, which is what makes room.
            if not expired:
                raise

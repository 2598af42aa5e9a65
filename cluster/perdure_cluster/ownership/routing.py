"""Routes each call to the host that owns its shard or partition, and retries while ownership moves."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Protocol

from perdure_cluster.keys import CLAIMS, claim_key
from perdure_cluster.ownership.membership import Member, Membership
from perdure_cluster.store.interface import Store
from perdure_cluster.store.mirror import Mirror
from perdure_protocol.endpoint import Call, Endpoint, Request, Response, deadline
from perdure_protocol.errors import Moved, Unavailable
from perdure_protocol.proto.roles_pb2 import Partition
from perdure_protocol.stream.frames import Service
from perdure_protocol.tuning import Tuning
from perdure_protocol.util.background import Background
from perdure_protocol.util.backoff import Backoff
from perdure_protocol.util.promise import Promise, as_promise, attempt

MOVE_SECONDS = 10.0
_MAX_CACHED_ROUTES = 4096
_SERVICES: dict[str, Service] = {"history": "History", "matching": "Matching"}


class PeerConnection(Endpoint, Protocol):
    async def close(self) -> None:
        """Fails the open calls with Unavailable."""


def partition_key(partition: Partition) -> str:
    return f"{partition.namespace}/{partition.task_queue}/{partition.kind}"


class ClusterRoutes:
    def __init__(
        self,
        store: Store,
        membership: Membership,
        local: Mapping[str, Endpoint],
        connect: Callable[[str, Service], PeerConnection],
        tuning: Tuning,
    ) -> None:
        self._shard_of = tuning.shard_of
        self._membership = membership
        self._local = local
        self._connect = connect
        self._connections: dict[tuple[Member, str], PeerConnection] = {}
        self._closed = False
        self._background = Background()
        self._change = _ChangeSignal()
        self._claims = Mirror(store, CLAIMS, bytes.decode)
        self._claims.subscribers.add(self._change.notify)
        membership.subscribe(self._members_changed)
        self._shards = [
            _Route(partial(self._shard_owner, claim_key(shard)), self._change, f"shard {shard}")
            for shard in range(tuning.shards)
        ]
        self._partition_route = lru_cache(_MAX_CACHED_ROUTES)(self._route_to_partition)

    async def run(self) -> None:
        await self._claims.run()

    async def close(self) -> None:
        self._closed = True
        self._change.notify()
        connections, self._connections = self._connections, {}
        await asyncio.gather(*(connection.close() for connection in connections.values()))
        await self._background.close()

    def history(self, namespace: str, workflow_id: str) -> Endpoint:
        return self._shards[self._shard_of(namespace, workflow_id)]

    def matching(self, partition: Partition) -> Endpoint:
        return self._partition_route(partition_key(partition))

    def history_hosts(self) -> Sequence[Endpoint]:
        return [self._endpoint(member, "history") for member in self._membership.members("history")]

    def matching_hosts(self) -> Sequence[Endpoint]:
        return [self._endpoint(member, "matching") for member in self._membership.members("matching")]

    def _route_to_partition(self, key: str) -> Endpoint:
        return _Route(partial(self._partition_owner, key), self._change, "the task queue")

    def _shard_owner(self, claim: bytes) -> Endpoint | None:
        member = self._membership.hosts.get(self._claims.values.get(claim, ""))
        return self._endpoint(member, "history") if member else None

    def _partition_owner(self, key: str) -> Endpoint | None:
        member = self._membership.owner("matching", key)
        return self._endpoint(member, "matching") if member else None

    def _endpoint(self, member: Member, role: str) -> Endpoint:
        identity = self._membership.identity
        if identity and member.id == identity.id:
            return self._local[role]
        if self._closed:
            raise Unavailable("This host is stopping.")
        if (member, role) not in self._connections:
            self._connections[member, role] = self._connect(member.address, _SERVICES[role])
        return self._connections[member, role]

    def _members_changed(self) -> None:
        # A frozen host's connection stays open, so its calls would hang unless the connection is closed here.
        for member, role in list(self._connections):
            if member.id not in self._membership.hosts:
                self._background.spawn(self._connections.pop((member, role)).close())
        self._change.notify()


class _ChangeSignal:
    """Wakes the calls that wait for an owner."""

    def __init__(self) -> None:
        self.generation = 0
        self._event = asyncio.Event()

    def notify(self) -> None:
        self.generation += 1
        self._event.set()
        self._event.clear()

    async def wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()


class _Route:
    __slots__ = ("_change", "_find_owner", "_owner", "_owner_generation", "_subject")

    def __init__(self, find_owner: Callable[[], Endpoint | None], change: _ChangeSignal, subject: str) -> None:
        self._find_owner = find_owner
        self._change = change
        self._subject = subject
        # Cached until the owner answers Moved, or the members or claims change.
        self._owner: Endpoint | None = None
        self._owner_generation = 0

    def call(self, call: Call[Request, Response], request: Request) -> Promise[Response]:
        return attempt(self._call_owner, call, request).catch(partial(self._if_moved, call, request, deadline.get()))

    def _call_owner(self, call: Call[Request, Response], request: Request) -> Awaitable[Response]:
        if self._owner is None or self._owner_generation != self._change.generation:
            self._owner, self._owner_generation = self._find_owner(), self._change.generation
            if self._owner is None:
                raise Moved("It has no owner.")
        return self._owner.call(call, request)

    def _if_moved(
        self, call: Call[Request, Response], request: Request, ends: float | None, error: BaseException
    ) -> Promise[Response]:
        if not isinstance(error, Moved):
            raise error
        return as_promise(self._retry(call, request, ends, error.message))

    async def _retry(
        self, call: Call[Request, Response], request: Request, ends: float | None, reason: str
    ) -> Response:
        deadline.set(ends)
        now, backoff = asyncio.get_running_loop().time, Backoff(0.005, 0.25)
        # Counted from the first refusal: a long poll may have waited far longer before its partition moved.
        give_up_at = min(now() + MOVE_SECONDS, ends or math.inf)
        while now() < give_up_at:
            self._owner = None
            await self._change.wait(min(backoff.step(), max(give_up_at - now(), 0.001)))
            try:
                return await self._call_owner(call, request)
            except Moved as error:
                reason = error.message
        raise Unavailable(f"No host is serving {self._subject}. {reason}")

"""Cluster membership: each live host has a key on its lease, and rendezvous hashing assigns work to the members."""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure_cluster.keys import ROOT, encode_segment
from perdure_cluster.store.interface import Change, Guard, GuardFailed, Lease, Put, Store, StoreUnavailable
from perdure_cluster.store.mirror import Mirror, Subscribers
from perdure_protocol.util.background import Background, run_forever

LEASE_SECONDS = 3
MEMBERS = ROOT + b"hosts/"

log = logging.getLogger(__name__)


class Member(NamedTuple):
    id: str
    address: str


@dataclass(eq=False)
class HostIdentity:
    """This host for the life of one lease. Setting `ended` gives the lease up, and the host joins again."""

    id: str
    lease: Lease
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Membership:
    def __init__(
        self, store: Store, host_id: str, address: str, roles: Sequence[str], join_guards: Sequence[Guard] = ()
    ) -> None:
        """The host joins, and joins again after it has lost its lease, only while the guards hold."""
        # None between leases.
        self.identity: HostIdentity | None = None
        # Every live host by its id, whatever its roles.
        self.hosts: dict[str, Member] = {}
        self._store = store
        self._host_id = host_id
        self._address = address
        self._roles = list(roles)
        self._join_guards = join_guards
        self._former_ids: set[str] = set()
        self._by_role: dict[str, list[Member]] = {}
        self._joined = asyncio.Event()
        self._subscribers = Subscribers()
        self._announcing = asyncio.Lock()
        self._owner = functools.lru_cache(maxsize=16384)(self._compute_owner)
        self._mirror = Mirror(store, MEMBERS, json.loads)
        self._mirror.subscribers.add(self._refresh)

    @property
    def is_member(self) -> bool:
        """Whether this host has a lease, and appears in its own view of the members."""
        return self.identity is not None and self.identity.id in self.hosts

    async def run(self) -> None:
        """Keeps this host a member until cancelled, and then leaves."""
        background = Background()
        background.spawn(self._mirror.run())
        try:
            await run_forever(self._hold_one_lease, 0)
        finally:
            await background.close()

    async def joined(self) -> None:
        await self._joined.wait()

    async def withdraw(self, role: str) -> None:
        """Stops advertising a role, so that its work moves to other hosts. The host stays a member."""
        self._roles = [each for each in self._roles if each != role]
        if self.identity:
            with contextlib.suppress(GuardFailed):
                await self._announce(self.identity)

    def members(self, role: str) -> list[Member]:
        return self._by_role.get(role, [])

    def subscribe(self, callback: Callable[[], object]) -> None:
        """Calls back when the members change, or this host's identity does."""
        self._subscribers.add(callback)

    def owner(self, role: str, key: str) -> Member | None:
        return self._owner(role, key)

    def owns(self, role: str, key: str) -> bool:
        owner = self._owner(role, key)
        return owner is not None and self.identity is not None and owner.id == self.identity.id

    def _compute_owner(self, role: str, key: str) -> Member | None:
        """Rendezvous hashing: when a host joins or leaves, only the keys that it gains or owned change owner."""
        return max(
            self.members(role),
            key=lambda member: hashlib.blake2b(f"{member.id}/{key}".encode(), digest_size=8).digest(),
            default=None,
        )

    async def _hold_one_lease(self) -> None:
        lease = await self._store.lease(LEASE_SECONDS)
        # The lease id distinguishes this identity from earlier ones with the same host id.
        identity = HostIdentity(f"{self._host_id}-{lease.id:x}", lease)
        expiry = asyncio.create_task(lease.expired())
        expiry.add_done_callback(lambda _: identity.ended.set())
        try:
            self.identity = identity
            await self._announce(identity, self._join_guards)
            await identity.ended.wait()
            log.warning("%s lost its lease, and is joining again", identity.id)
        finally:
            expiry.cancel()
            identity.ended.set()
            self.identity = None
            self._former_ids.add(identity.id)
            self._refresh()
            # If the revocation fails, the lease expires anyway.
            with contextlib.suppress(StoreUnavailable):
                await lease.revoke()

    async def _announce(self, identity: HostIdentity, guards: Sequence[Guard] = ()) -> None:
        async with self._announcing:
            key = MEMBERS + encode_segment(identity.id)
            record = json.dumps({"id": identity.id, "address": self._address, "roles": self._roles}).encode()
            revision = await self._store.commit([Put(key, record, identity.lease.id)], guards)
            self._mirror.learn(Change(key, record, revision))

    def _refresh(self) -> None:
        if not self._mirror.listed.is_set():
            return
        self.hosts = {}
        self._by_role = {}
        for _, record in sorted(self._mirror.values.items()):
            # A former identity of this host: its lease may not have expired yet, but it serves nothing.
            if record["id"] in self._former_ids:
                continue
            member = self.hosts[record["id"]] = Member(record["id"], record["address"])
            for role in record["roles"]:
                self._by_role.setdefault(role, []).append(member)
        self._owner.cache_clear()
        if self.is_member:
            self._joined.set()
        else:
            self._joined.clear()
        self._subscribers.notify()

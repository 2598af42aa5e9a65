"""Some or all of the roles, wired together. Everything that touches the world is passed in."""

import asyncio
import contextlib
import random
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

from perdure_cluster.deployments import Deployments
from perdure_cluster.leaseless import DeletionsOnly
from perdure_cluster.membership import Membership
from perdure_cluster.namespaces import Namespaces
from perdure_cluster.policies import Policies
from perdure_cluster.routing import ClusterRoutes, Connection
from perdure_cluster.store import Store
from perdure_cluster.store_format import check_format
from perdure_cluster.tenure import HAND_OVER_SECONDS, ShardTenure
from perdure_controller.custody import Custody
from perdure_controller.history import History
from perdure_matching.matching import Matching
from perdure_operator.frontend.frontend import Frontend
from perdure_protocol.background import Background, persist
from perdure_protocol.clock import Clock
from perdure_protocol.endpoint import Handlers, Routes
from perdure_protocol.names import DEFAULT_NAMESPACE
from perdure_protocol.stream.frames import Service


@dataclass(frozen=True)
class World:
    store: Store
    connect: Callable[[str, Service], Connection]
    clock: Clock = field(default_factory=Clock)
    randomness: random.Random = field(default_factory=random.Random)
    # For the read model's queries; None runs them on the event loop.
    executor: Executor | None = None
    # Gives each role its way to the others, so that a test or the tour can stand in between.
    intercept: Callable[[str, Routes], Routes] = lambda role, routes: routes
    custody: Custody = field(default_factory=Custody)

    def new_id(self) -> str:
        return str(uuid.UUID(int=self.randomness.getrandbits(128), version=4))


class Host:
    def __init__(self, world: World, roles: Sequence[str], peer_address: str) -> None:
        store, clock = world.store, world.clock
        self.id = world.new_id()[:8]
        self.handlers: dict[str, Handlers] = {}
        self.store = store
        self._background = Background()
        self.membership = membership = Membership(store, self.id, peer_address, roles)
        self._routes = routes = ClusterRoutes(store, membership, self.handlers, world.connect)
        self.namespaces = namespaces = Namespaces(store, world.new_id)
        self._deployments = deployments = Deployments(store)
        self._policies = policies = Policies(store)
        self._tenure = ShardTenure(store, membership)
        self._roles: dict[str, Frontend | History | Matching] = {}
        self.history: History | None = None
        self.matching: Matching | None = None
        if "frontend" in roles:
            self._roles["frontend"] = Frontend(
                store, world.intercept("frontend", routes), namespaces, deployments, policies, clock, world.executor
            )
        if "matching" in roles:
            self._roles["matching"] = self.matching = Matching(
                membership, world.intercept("matching", routes), deployments, clock, policies
            )
        if "history" in roles:
            self._roles["history"] = self.history = History(
                store,
                self._tenure,
                world.intercept("history", routes),
                namespaces,
                deployments,
                clock,
                world.new_id,
                policies,
                world.custody,
            )
        self.handlers.update({name: role.handlers for name, role in self._roles.items()})

    @property
    def is_member(self) -> bool:
        identity = self.membership.identity
        return identity is not None and identity.id in self.membership.hosts

    async def start(self) -> None:
        """Returns once the host is a member. Calls for shards that it has yet to claim wait for them."""
        await persist(self._check_format)
        for follow in (
            self.namespaces.run,
            self._deployments.documents.run,
            self._policies.documents.run,
            self._routes.run,
        ):
            self._background.spawn(follow())
        await persist(lambda: self.namespaces.ensure(DEFAULT_NAMESPACE))
        await self._deployments.documents.synced()
        await self._policies.documents.synced()
        for role in self._roles.values():
            role.start()
        self._background.spawn(self.membership.run())
        if self.history:
            self._background.spawn(self._tenure.run(self.history))
        await self.membership.joined()

    async def hand_over(self) -> None:
        """Passes this host's work to the others. If the store does not answer, it passes when the lease ends."""
        leaving = self._background.spawn(self._leave())
        await asyncio.wait([leaving], timeout=HAND_OVER_SECONDS)

    async def close(self) -> None:
        for role in self._roles.values():
            await role.close()
        await self._routes.close()
        await self._background.close()

    async def _check_format(self) -> None:
        # The store that raises this marks the format later, before it grants a lease.
        with contextlib.suppress(DeletionsOnly):
            await check_format(self.store)

    async def _leave(self) -> None:
        await persist(lambda: self.membership.withdraw("matching"))
        if self.history:
            await self._tenure.hand_over()

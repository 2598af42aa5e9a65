"""Gives places under concurrency limits to the workflows that have waited longest.

A place is granted by compare-and-swap, so any host may do it, and two that try at once cannot pass the limit.
"""

import asyncio
import contextlib
import sys
import zlib

from perdure_cluster.keys import name_in
from perdure_cluster.policies import Policies
from perdure_cluster.reader import BatchedReader
from perdure_cluster.store import Delete, Guard, GuardFailed, Put, Range, Store, Write, under
from perdure_controller.host.residents import Resident
from perdure_controller.host.runs import Runs
from perdure_controller.storage.groups import first_of_each
from perdure_controller.storage.layout import GRANTED, GRANTS, HELD, WAITING, gate_of, lent_place, run_named_by
from perdure_protocol import calls
from perdure_protocol.background import Background, persist
from perdure_protocol.endpoint import Routes
from perdure_protocol.errors import FailedPrecondition, NotFound
from perdure_protocol.proto.roles_pb2 import AdmitRequest

SWEEP_SECONDS = 5
_GRANTS_AT_ONCE = 40
_GRANT_COUNTERS = 64


class PlaceKeeper:
    """A gate is one limit with one value of its key, or one holder's place while it may be lent."""

    def __init__(
        self,
        runs: Runs,
        store: Store,
        reader: BatchedReader,
        policies: Policies,
        routes: Routes,
        background: Background,
    ) -> None:
        self._runs = runs
        self._store = store
        self._reader = reader
        self._policies = policies
        self._routes = routes
        self._background = background
        # The gates being served, and whether each needs another look.
        self._serving: dict[bytes, bool] = {}
        runs.on_published.append(self._after_commit)

    async def sweep(self) -> None:
        """Finds what a host that died, or a change of policy, has left to do."""
        if self._runs.cache.holds(0):
            for state in (GRANTED, WAITING):
                async for item in first_of_each(self._reader, state, 3):
                    self._nudge(gate_of(item.key[len(state) :]))

    def _after_commit(self, resident: Resident) -> None:
        if gates := resident.workflow.moved_gates:
            resident.workflow.moved_gates = []
            for gate in gates:
                self._nudge(gate)

    def _nudge(self, gate: bytes) -> None:
        if gate not in self._serving:
            self._background.spawn(self._serve(gate))
        self._serving[gate] = True

    async def _serve(self, gate: bytes) -> None:
        try:
            while self._serving[gate]:
                self._serving[gate] = False
                await persist(lambda: self._step(gate))
        finally:
            del self._serving[gate]

    async def _step(self, gate: bytes) -> None:
        counter = GRANTS + b"%02d" % (zlib.crc32(gate) % _GRANT_COUNTERS)
        waiting, granted, held, grants = await self._reader.read(
            under(WAITING + gate, _GRANTS_AT_ONCE),
            under(GRANTED + gate, _GRANTS_AT_ONCE),
            under(HELD + gate, 1),
            Range(counter),
        )
        chosen = waiting.items[: max(await self._limit(gate) - granted.total - held.total, 0)]
        places = [item.key[len(WAITING) :] for item in chosen]
        if chosen:
            writes: list[Write] = [Put(counter, b"")]
            writes += [write for place in places for write in (Delete(WAITING + place), Put(GRANTED + place, b""))]
            guards = [Guard(item.key, item.revision) for item in chosen]
            self._serving[gate] = True
            try:
                await self._store.commit(
                    writes, [*guards, Guard(counter, grants.items[0].revision if grants.items else 0)]
                )
            except GuardFailed:
                return
        await asyncio.gather(*map(self._admit, [*(item.key[len(GRANTED) :] for item in granted.items), *places]))

    async def _admit(self, place: bytes) -> None:
        namespace, workflow_id, _ = run_named_by(place)
        request = AdmitRequest(namespace=namespace, workflow_id=workflow_id, place=place)
        # A workflow that has closed gave the place up in that commit.
        with contextlib.suppress(NotFound, FailedPrecondition):
            await self._routes.history(namespace, workflow_id).call(calls.ADMIT, request)

    async def _limit(self, gate: bytes) -> int:
        namespace, name, key = map(name_in, gate[:-1].split(b"/"))
        if lent := lent_place(key):
            (lender,) = await self._reader.read(Range(HELD + lent))
            return 1 if lender.items else 0
        limit = self._policies.rules(namespace).concurrency.get(name)
        return limit.max_running if limit else sys.maxsize

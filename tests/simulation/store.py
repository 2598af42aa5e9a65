"""A store across the network, which fails as etcd does. Its keys are in the embedded store's database."""

import asyncio
from bisect import bisect_right
from functools import partial

from perdure_cluster.store.interface import Compacted, StoreFull, StoreUnavailable, check_size
from perdure_cluster.store.space import SpaceMonitor
from perdure_cluster.store.sqlite.database import Database
from perdure_protocol.errors import CallError
from tests.simulation.network import Pipe

NAME = "store"
_CALL_SECONDS = 4
_RENEWAL_SECONDS = 0.5


class Quota(SpaceMonitor):
    """Measures exactly. What is deleted is free at once, and there is no reserve."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._sizes = {}
        self._used = 0

    def used(self):
        return self._used

    def limit(self, capacity):
        self.capacity = capacity
        self.count([])

    def count(self, changes):
        for key, value, _ in changes:
            self._used -= self._sizes.pop(key, 0)
            if value is not None:
                self._sizes[key] = len(key) + len(value)
                self._used += self._sizes[key]
        self.peak = max(self.peak, self._used)
        self.alarmed = self.exhausted = self._used >= self.capacity


class StoreServer:
    def __init__(self, network):
        self.network = network
        self.simulator = network.simulator
        self.database = Database(None)
        # The chance that a call's outcome is hidden from its caller.
        self.ambiguous_calls = 0
        self.down = False
        self.full = False
        self.space = Quota()
        self.leases = {}
        self.watches = {}
        # Called with the machine that wrote, if one did, and the changes.
        self.observers = []
        self._log = []
        self._compacted = 0
        self.simulator.every(_RENEWAL_SECONDS, self._renew)

    def reaches(self, machine):
        return not self.down and self.network.connects(machine, NAME)

    def commit(self, machine, writes, guards):
        has_puts = any(len(write) == 3 for write in writes)
        if self.space.alarmed and has_puts:
            raise StoreFull("The store is past its quota")
        if self.full and has_puts:
            # etcd may apply the batch that fills it.
            if self.simulator.chance(0.1):
                self.database.commit(writes, guards)
                self._publish(machine)
            raise StoreFull("The store is full")
        revision = self.database.commit(writes, guards)
        self._publish(machine)
        return revision

    def grant(self, machine, seconds):
        if self.space.alarmed:
            raise StoreFull("The store is past its quota")
        id = self.database.grant()
        self.leases[id] = lease = _Lease(self, machine, id, seconds)
        return lease

    def revoke(self, lease):
        lease.alive = False
        self.database.revoke(lease.id)
        self._publish(None)

    def compact(self):
        self._log, self._compacted = [], self.database.revision
        self.end_watches(Compacted)

    def end_watches(self, kind):
        for watch in list(self.watches):
            watch.send(kind("The watch has ended"))
        self.watches.clear()

    def add_watch(self, watch, after_revision):
        if after_revision < self._compacted:
            watch.send(Compacted("The revision is gone"))
            return
        self.watches[watch] = None
        for changes in self._log[bisect_right(self._log, after_revision, key=lambda each: each[0].revision) :]:
            watch.offer(changes)

    def _publish(self, machine):
        while self.database.committed:
            changes = self.database.committed.popleft()
            self._log.append(changes)
            self.space.count(changes)
            self.simulator.note(machine, "wrote", *(change.key for change in changes[:12]))
            for watch in self.watches:
                watch.offer(changes)
            for observer in self.observers:
                observer(machine, changes)

    def _renew(self):
        for lease in list(self.leases.values()):
            renewed = lease.renewing and lease.machine.running and self.reaches(lease.machine)
            # An election gives every lease its whole time again.
            lease.silence = 0 if renewed or self.down else lease.silence + _RENEWAL_SECONDS
            if lease.alive and lease.silence >= lease.seconds:
                self.revoke(lease)
            if not lease.alive and (renewed or lease.machine.dead):
                lease.machine.call_soon(lease.gone.set)
                del self.leases[lease.id]


class _Lease:
    def __init__(self, server, machine, id, seconds):
        self.machine = machine
        self.id = id
        self.seconds = seconds
        self.alive = True
        self.renewing = False
        self.silence = 0
        self.gone = asyncio.Event()
        self._server = server

    async def expired(self):
        await self.gone.wait()

    async def revoke(self):
        self.renewing = False
        await RemoteStore(self._server, self.machine).call(partial(self._server.revoke, self))
        self.gone.set()


class _Watch:
    def __init__(self, network, machine, prefix):
        self.unread = asyncio.Queue()
        self._prefix = prefix
        self._pipe = Pipe(network, NAME, machine)

    def offer(self, changes):
        if wanted := [change for change in changes if change.key.startswith(self._prefix)]:
            self.send(wanted)

    def send(self, update):
        self._pipe.send(self.unread.put_nowait, update)


class RemoteStore:
    """One machine's client."""

    def __init__(self, server, machine):
        self._server = server
        self._machine = machine
        self._simulator = server.simulator
        self._latency = server.network.latency

    async def commit(self, writes, guards=()):
        check_size(writes, guards)
        return await self.call(partial(self._server.commit, self._machine, tuple(writes), tuple(guards)))

    async def read(self, ranges):
        return await self.call(partial(self._server.database.read, tuple(ranges)))

    async def lease(self, seconds):
        lease = await self.call(partial(self._server.grant, self._machine, seconds))
        lease.renewing = True
        return lease

    async def watch(self, prefix, after_revision):
        watch = _Watch(self._server.network, self._machine, prefix)
        try:
            await self.call(partial(self._server.add_watch, watch, after_revision))
            while not isinstance(update := await watch.unread.get(), CallError):
                yield update
            raise update
        finally:
            self._server.watches.pop(watch, None)

    async def close(self):
        pass

    async def call(self, operation):
        simulator, reply = self._simulator, self._machine.create_future()
        if simulator.chance(self._server.ambiguous_calls):
            result = simulator.random.choice(["never applied", "applied", "applied late"])
            simulator.fault(f"store call {result}", self._machine)
            fails_after = simulator.random.choice([0.003, 0.003, 0.1, _CALL_SECONDS])
            self._answer(fails_after, reply, StoreUnavailable("No answer came"))
            if result != "never applied":
                lateness = fails_after + simulator.random.choice([0.002, 0.02, 2]) * simulator.random.random()
                simulator.after(0.001 if result == "applied" else lateness, self._perform, operation, None)
        else:
            simulator.after(self._latency(), self._perform, operation, reply)
        return await reply

    def _perform(self, operation, reply):
        if not self._server.reaches(self._machine):
            self._answer(0.05 if self._server.down else _CALL_SECONDS, reply, StoreUnavailable("No answer came"))
            return
        try:
            outcome = operation()
        except CallError as error:
            outcome = error
        self._answer(self._latency(), reply, outcome)

    def _answer(self, seconds, reply, outcome):
        if reply:
            self._machine.call_later(seconds, _resolve, reply, outcome)


def _resolve(reply, outcome):
    if not reply.done():
        (reply.set_exception if isinstance(outcome, CallError) else reply.set_result)(outcome)

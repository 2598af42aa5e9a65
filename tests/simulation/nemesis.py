"""Chooses the faults. Each seed allows only some kinds, so that no kind always hides another."""

from perdure_cluster.store.interface import StoreUnavailable
from tests.simulation import database, store

MAX_SKEW_SECONDS = 2


class Nemesis:
    def __init__(self, cluster):
        self._cluster = cluster
        self._network = cluster.network
        self._store = cluster.store
        self._simulator = cluster.simulator
        self._random = random = cluster.simulator.random
        kinds = [
            self._crash,
            self._crash,
            self._stop,
            self._freeze,
            self._partition,
            self._isolate,
            self._skew_clock,
            self._expire_lease,
            self._compact,
            self._stall_watches,
            self._store_outage,
            self._fill_store,
        ]
        if cluster.database:
            kinds += [self._database_outage, self._database_outage]
        self._kinds = random.sample(kinds, random.randint(1, 6))
        self._mean_pause = random.choice([0.7, 2, 5])
        self._active = False
        self._simulator.every(1, self._restart_the_dead)
        self._schedule_next()

    def begin(self):
        choice = self._random.choice
        self._active = True
        self._network.breaks = choice([0, 0, 0.002, 0.02])
        self._network.delays = choice([0, 0.005, 0.05])
        self._network.repeats = choice([0, 0.05])
        self._store.ambiguous_calls = choice([0, 0.01, 0.08])
        if self._cluster.database:
            self._cluster.database.ambiguous_calls = choice([0, 0.03, 0.2])

    def heal(self):
        """Clocks stay wrong: nothing should need them right."""
        self._simulator.note("HEAL")
        self._active = False
        self._network.breaks = self._network.delays = self._network.repeats = self._store.ambiguous_calls = 0
        self._network.cuts.clear()
        self._store.down = self._store.full = False
        if self._cluster.database:
            self._cluster.database.down, self._cluster.database.ambiguous_calls = False, 0
        for process in self._cluster.processes:
            process.machine.interrupt_after(0, None)
            process.machine.thaw()

    def _schedule_next(self):
        self._simulator.after(self._random.expovariate(1 / self._mean_pause), self._inject)

    def _inject(self):
        if self._active:
            self._random.choice(self._kinds)()
        self._schedule_next()

    def _duration(self):
        """Around the times that matter: a lease's 3 s, a stream's 4 s, a session's 10 s."""
        return self._random.choice([0.5, 5, 5, 15]) * self._random.uniform(0.2, 1)

    def _restart_the_dead(self):
        for process in self._cluster.processes:
            if process.machine.dead and (not self._active or self._simulator.chance(0.35)):
                process.start()

    def _interrupt_mid_work(self, interruption):
        process = self._random.choice(self._cluster.processes)
        process.machine.interrupt_after(self._random.randint(1, 120), lambda: interruption(process))

    def _crash(self):
        def crash(process):
            self._simulator.fault("crash", process.name)
            process.kill(silently=self._simulator.chance(0.3))

        self._interrupt_mid_work(crash)

    def _freeze(self):
        def freeze(process):
            self._simulator.fault("freeze", process.name)
            process.machine.frozen = True
            self._simulator.after(self._duration(), process.machine.thaw)

        self._interrupt_mid_work(freeze)

    def _stop(self):
        process = self._random.choice(self._cluster.processes)
        self._simulator.fault("graceful stop", process.name)
        process.stop()

    def _names(self):
        stores = [store.NAME, database.NAME] if self._cluster.database else [store.NAME]
        return [*stores, *(process.name for process in self._cluster.processes)]

    def _partition(self):
        self._cut([self._random.sample(self._names(), 2)])

    def _isolate(self):
        """From the rest of the cluster, but not from clients."""
        name = self._random.choice(self._cluster.servers).name
        self._cut([(name, other) for other in self._names() if other != name])

    def _cut(self, pairs):
        self._simulator.fault("partition", pairs)
        cuts, seconds = self._network.cuts, self._duration()
        for pair in map(set, pairs):
            cuts.append(pair)
            self._simulator.after(seconds, lambda pair=pair: pair in cuts and cuts.remove(pair))

    def _skew_clock(self):
        server = self._random.choice(self._cluster.servers)
        server.clock.skew = self._random.uniform(-MAX_SKEW_SECONDS, MAX_SKEW_SECONDS)
        self._simulator.fault("clock skew", server.name, server.clock.skew)

    def _expire_lease(self):
        if leases := [lease for lease in self._store.leases.values() if lease.alive]:
            lease = self._random.choice(leases)
            self._simulator.fault("expired lease", lease.machine)
            self._store.revoke(lease)

    def _compact(self):
        self._simulator.fault("compaction")
        self._store.compact()

    def _stall_watches(self):
        self._simulator.fault("stalled watches")
        self._store.watches = {watch: None for watch in self._store.watches if self._simulator.chance(0.5)}

    def _store_outage(self):
        self._store.end_watches(StoreUnavailable)
        self._for_a_while("down")

    def _database_outage(self):
        self._simulator.fault("database down")
        self._cluster.database.down = True
        self._simulator.after(self._duration(), setattr, self._cluster.database, "down", False)

    def _fill_store(self):
        self._for_a_while("full")

    def _for_a_while(self, condition):
        self._simulator.fault(f"store {condition}")
        setattr(self._store, condition, True)
        self._simulator.after(self._duration() / 2, setattr, self._store, condition, False)

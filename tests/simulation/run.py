"""Simulates one seed: builds a cluster with its tuning, runs a driver on it, and reports the first violation."""

import contextlib
import gc
import logging
from collections import Counter
from typing import NamedTuple
from unittest import mock

from perdure_protocol.errors import Internal
from perdure_protocol.tuning import Tuning
from tests.simulation.cluster import Cluster
from tests.simulation.driver import Driver
from tests.simulation.machines import Machine, Simulator
from tests.workload import workflows

# A few runs never reach the engine's thresholds, so seeds lower them. None leaves one as it is.
_THRESHOLDS = {
    "shards": [*[4, 8] * 20, None],
    "records_per_snapshot": [None, 1, 3],
    "inline_bytes": [None, None, 600],
    "known_id_bits": [64, 4096],
    "known_id_capacity": [None, 3],
    "loose_id_hashes": [None, 2],
    "start_concurrency": [None, 1],
    "waiting_starts": [None, 1],
    "history_page_bytes": [None, None, 500],
    "cached_runs": [None, None, 0],
    "recent_event_bytes": [None, 0],
    "log_run_bytes": [None, None, 400, 1500],
    "log_runs": [None, None, None, 2],
    "log_seconds": [None, None, 0, 10],
    "blob_bytes": [None, 400],
    "unsealed_item_bytes": [None, 0, 200],
    "pack_after": [None, 1],
    "matching_window": [None, None, 4],
    "inherited_requests": [None, 0],
    "receipt_batch_size": [None, 2],
    "recent_starts": [None, 1],
    "copied_signal_bytes": [None, 0],
    "received_signal_bytes": [None, 1],
    "unpaged_completion_bytes": [None, None, 600],
}


class PlantedBug(Exception):
    """The one error that the engine may log."""


class Outcome(NamedTuple):
    violation: str | None
    trace: str
    counters: Counter
    runs: int
    seconds: float


def simulate(seed, show=None, driver=Driver, layout=None, thresholds=_THRESHOLDS, has_database=None, **fixed_tuning):
    """The driver's `drive` runs on the clients' machine. `layout` lists the roles of each host.

    The seed picks a value for each of `thresholds`. `fixed_tuning` has fields of `Tuning` that override its picks.
    Odd seeds have a database, unless `has_database` says otherwise.
    """
    simulator = Simulator(seed, show)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_errors_as_violations(simulator))
        picked = {name: simulator.random.choice(values) for name, values in thresholds.items()}
        lowered = {name: value for name, value in picked.items() if value is not None} | fixed_tuning
        for name, value in lowered.items():
            simulator.note(name, "=", value)
        # When the collector runs depends on what the process did before.
        gc.disable()
        stack.callback(gc.enable)
        cluster = Cluster(simulator, layout, Tuning(**lowered), seed % 2 if has_database is None else has_database)
        if cluster.database:
            stack.callback(cluster.database.connection.close)
        stack.callback(cluster.store.database.close)
        stack.callback(simulator.end)
        stack.enter_context(mock.patch.object(workflows, "note", cluster.journal.append))
        for process in cluster.processes:
            process.start()
        machine = Machine(simulator, "client")
        simulator.run(until=simulator.spawn(machine, driver(cluster, machine).drive()))
        violation = next(iter(simulator.violations), None)
        return Outcome(
            violation, simulator.trace.hexdigest(), simulator.counters, len(cluster.inspector.histories), simulator.now
        )


def _is_planted(error):
    """Other hosts see a planted bug as an internal error that names it."""
    return isinstance(error, PlantedBug) or (isinstance(error, Internal) and PlantedBug.__name__ in error.message)


@contextlib.contextmanager
def _errors_as_violations(simulator):
    """No fault should make the engine log an error: that is kept for bugs."""

    class Handler(logging.Handler):
        def emit(self, record):
            if record.levelno >= logging.ERROR and not (record.exc_info and _is_planted(record.exc_info[1])):
                simulator.violations.append(self.format(record))
            simulator.note("LOG", record.getMessage())

    root = logging.getLogger()
    with mock.patch.object(root, "handlers", [Handler(logging.WARNING)]):
        yield

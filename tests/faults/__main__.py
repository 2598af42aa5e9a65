"""python -m tests.faults --workflows 100000 --faults 200"""

import contextlib
import random
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import uvloop

from tests.faults.network import isolate_this_command
from tests.faults.runner import FaultRunner
from tests.faults.testbeds import EtcdTestbed, SqliteTestbed
from tests.workload.processes import Journal

_TESTBEDS = {"etcd": EtcdTestbed, "postgres": partial(EtcdTestbed, has_database=True), "sqlite": SqliteTestbed}


@click.command(context_settings={"show_default": True})
@click.option("--store", type=click.Choice(list(_TESTBEDS)), default="etcd", help="postgres is etcd with PostgreSQL.")
@click.option("--workflows", default=2000, help="At least this many workflow ids are run and audited.")
@click.option("--faults", default=14)
@click.option("--max-fault-seconds", default=12.0)
@click.option("--concurrency", default=200, help="Scenarios that run at a time.")
@click.option("--seed", default=0, help="Fixes the choices, though not the timing.")
def main(store, workflows, faults, max_fault_seconds, concurrency, seed):
    """Run workflows on real processes that are killed, frozen and cut off. It needs Linux namespaces."""
    isolate_this_command()
    directory, began = Path(tempfile.mkdtemp(prefix="perdure-faults-")), time.monotonic()
    print(f"Logs and data are in {directory}, and stay there if a check fails.", flush=True)
    journal = Journal(directory)
    with contextlib.ExitStack() as stack:
        testbed = _TESTBEDS[store](stack, directory, journal, random.Random(seed))
        runner = FaultRunner(testbed, random.Random(seed), workflows, faults, max_fault_seconds)
        uvloop.run(runner.run(journal, concurrency))
    print("Faults:", ", ".join(f"{name}: {count}" for name, count in runner.injected.items()))
    print(
        f"Nothing was lost: {len(runner.audit.workflows)} workflows, {len(runner.audit.runs)} runs,",
        f"{len(journal.lines())} activity attempts, {runner.injected.total()} faults, {time.monotonic() - began:.0f} s",
    )
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()

"""python -m tests.faults --workflows 100000 --faults 200"""

import contextlib
import random
import shutil
import tempfile
import time
from pathlib import Path

import click
import uvloop

from tests.faults.network import isolate_this_command
from tests.faults.ordeal import Ordeal
from tests.faults.rigs import EtcdRig, SqliteRig
from tests.workload.processes import Journal

_RIGS = {"etcd": EtcdRig, "sqlite": SqliteRig}


@click.command(context_settings={"show_default": True})
@click.option("--store", type=click.Choice(list(_RIGS)), default="etcd")
@click.option("--workflows", default=2000, help="At least this many workflow ids are run and audited.")
@click.option("--faults", default=14)
@click.option("--longest-fault", default=12.0, metavar="SECONDS")
@click.option("--at-once", default=200, help="Stories under way at a time.")
@click.option("--seed", default=0, help="Fixes the choices, though not the timing.")
def main(store, workflows, faults, longest_fault, at_once, seed):
    """Run workflows on real processes that are killed, frozen and cut off. It needs Linux namespaces."""
    isolate_this_command()
    directory, began = Path(tempfile.mkdtemp(prefix="perdure-faults-")), time.monotonic()
    print(f"Logs and data are in {directory}, and stay there if a check fails.", flush=True)
    journal = Journal(directory)
    with contextlib.ExitStack() as stack:
        rig = _RIGS[store](stack, directory, journal, random.Random(seed))
        ordeal = Ordeal(rig, random.Random(seed), workflows, faults, longest_fault)
        uvloop.run(ordeal.run(journal, at_once))
    print("Faults:", ", ".join(f"{name}: {count}" for name, count in ordeal.struck.items()))
    print(
        f"Nothing was lost: {len(ordeal.audit.workflows)} workflows, {len(ordeal.audit.runs)} runs,",
        f"{len(journal.lines())} activity attempts, {ordeal.struck.total()} faults, {time.monotonic() - began:.0f} s",
    )
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()

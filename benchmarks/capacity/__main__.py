"""Each command prints its figures, and fails if a run is lost."""

import tempfile
from pathlib import Path

import click
import uvloop

from benchmarks.capacity import many_runs, sizes
from perdure_protocol.limits import MIB
from tests.integration.controller import soak as soaking
from tests.support.etcd import Etcd

RUNS = click.option("--runs", default=100_000, show_default=True)


def run(measure, *args):
    with tempfile.TemporaryDirectory(prefix="perdure-capacity-") as directory:
        uvloop.run(measure(Path(directory), *args))


@click.group()
def main():
    """How much one etcd and one controller can hold."""


@main.command()
@RUNS
def sleeping(runs):
    """Memory with many sleeping runs; then all wake."""
    run(many_runs.sleeping, runs)


@main.command()
@RUNS
def restart(runs):
    """A restart and a takeover with many sleeping runs, and with few."""
    run(many_runs.restart, runs)


@main.command()
@RUNS
def backlog(runs):
    """Memory while tasks pile up with no worker, and while they drain."""
    run(many_runs.backlog, runs)


@main.command("bytes")
@click.option("--runs", default=1000, show_default=True)
def stored_bytes(runs):
    """What open, closed and packed runs take in etcd."""
    run(sizes.measure, runs)


@main.command()
@click.option("--quota-mib", default=64, show_default=True)
def soak(quota_mib):
    """Writes ten times etcd's quota with a short retention, then fills it with a long one."""

    async def measure(directory):
        for scenario in (soaking.with_short_retention, soaking.with_long_retention):
            folder = directory / scenario.__name__
            with Etcd(folder, f"--quota-backend-bytes={quota_mib * MIB}") as etcd:
                print(scenario.__name__, await scenario(etcd, folder), flush=True)

    run(measure)


main()

"""How long runs pause when one of three hosts, or etcd's leader, is lost: python -m benchmarks.failover

Runs execute steps continuously during a fault. A run's pause is its longest gap between steps. Each run must then
finish with all its steps in order.
"""

import asyncio
import itertools
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import click
import uvloop

import perdure
from perdure_cluster.keys import CLAIMS
from perdure_cluster.store.etcd import EtcdStore
from perdure_cluster.store.interface import prefix_range
from perdure_protocol import calls
from perdure_protocol.names import SHARDS
from perdure_protocol.proto.repair_pb2 import GetDemandRequest
from perdure_protocol.stream.client import StreamEndpoint
from tests.support.etcd import etcd_cluster
from tests.support.processes import Process, eventually, free_port

RUNS = 60
STEP_SECONDS = 0.05
FROZEN_SECONDS = 6
SATURATED_SECONDS = 15

# By run: when each of its steps ran. A run ends when it is no longer here.
stepped_at: dict[str, list[float]] = {}


@perdure.activity
async def step(run: str, number: int) -> int | None:
    await asyncio.sleep(STEP_SECONDS)
    if run not in stepped_at:
        return None
    stepped_at[run].append(time.monotonic())
    return number


@perdure.workflow
async def stepper(run: str) -> int:
    number = 0
    while (result := await step(run, number)) is not None:
        if result != number:
            raise perdure.ApplicationError(f"Step {number} was given the result of step {result}.")
        number += 1
    return number


@perdure.workflow
async def sleeper() -> None:
    await asyncio.sleep(30 * 86_400)


class Cluster:
    def __init__(self, stack, directory):
        self.members = stack.enter_context(etcd_cluster(directory))
        urls = [member.url for member in self.members]
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        self.hosts = []
        for index, address in enumerate(addresses):
            # Each begins with another member, so that one of them is always on the member that is lost.
            etcd = ",".join(urls[index:] + urls[:index])
            command = [sys.executable, "-m", "perdure_cli", "server", "--listen", address, "--etcd", etcd]
            self.hosts.append(stack.enter_context(Process(command, directory / f"{index}.log", ready="Serving on")))
        self._addresses = addresses
        self._store = EtcdStore(urls)
        stack.push_async_callback(self._store.close)

    @asynccontextmanager
    async def client(self):
        """On the first host, and on the next if that is lost, as behind a Service."""
        endpoint = StreamEndpoint("ipv4:" + ",".join(self._addresses))
        try:
            yield perdure.Client(endpoint, patience=120)
        finally:
            await endpoint.close()

    async def owners(self):
        (page,) = await self._store.read([prefix_range(CLAIMS)])
        return {item.value for item in page.items} if page.total == SHARDS else set()

    async def heal(self):
        async def spread():
            return len(await self.owners()) == 3

        for process in (*self.members, *self.hosts):
            if not process.running:
                await asyncio.to_thread(process.start)
        await eventually(spread)

    def leader(self):
        return next(member for member in self.members if member.is_leader())


async def nothing(cluster):
    await asyncio.sleep(2)


async def stop(cluster):
    await asyncio.to_thread(cluster.hosts[1].stop)


async def stop_the_workers_host(cluster):
    await asyncio.to_thread(cluster.hosts[0].stop)


async def kill(cluster):
    cluster.hosts[1].kill()


async def kill_the_workers_host(cluster):
    cluster.hosts[0].kill()


async def kill_etcds_leader(cluster):
    cluster.leader().kill()


async def kill_a_host_and_etcds_leader(cluster):
    cluster.leader().kill()
    cluster.hosts[1].kill()


async def freeze(cluster):
    before = await cluster.owners()
    cluster.hosts[1].freeze()
    await asyncio.sleep(FROZEN_SECONDS)
    cluster.hosts[1].thaw()
    await cluster.heal()
    assert await cluster.owners() != before, "The frozen host kept its lease, so this showed nothing."


FAULTS = (
    nothing,
    stop,
    stop_the_workers_host,
    kill,
    kill_the_workers_host,
    kill_etcds_leader,
    kill_a_host_and_etcds_leader,
    freeze,
)


def worker(client):
    return perdure.Worker(client, task_queue="q", workflows=[stepper, sleeper], activities=[step], replay_gate=False)


async def pause_from(fault, cluster):
    async def all_step(times):
        counts = {run: len(steps) for run, steps in stepped_at.items()}
        ends = time.monotonic() + 120
        while behind := [run for run, count in counts.items() if len(stepped_at[run]) < count + times]:
            assert time.monotonic() < ends, (
                f"{len(behind)} runs are behind: {await client.handle(behind[0]).describe()}"
            )
            await asyncio.sleep(0.05)

    await cluster.heal()
    async with cluster.client() as client, worker(client):
        stepped_at.update({f"{time.time_ns()}-{index}": [] for index in range(RUNS)})
        handles = await asyncio.gather(*(client.start(stepper, run, task_queue="q", id=run) for run in stepped_at))
        await all_step(10)
        began = time.monotonic()
        await fault(cluster)
        await all_step(20)
        steps = dict(stepped_at)
        stepped_at.clear()
        for handle, times in zip(handles, steps.values(), strict=True):
            # A step may run again if its result was lost, but none may be missed.
            assert 0 < await handle.result() <= len(times)
    return [max(b - a for a, b in itertools.pairwise(times) if b > began) - STEP_SECONDS for times in steps.values()]


async def add_sleepers(cluster, more, concurrency=500):
    """While `more()` is true. Returns once they are all asleep."""

    async def add(client):
        while more():
            await client.start(sleeper, task_queue="q")

    async def drained():
        await asyncio.sleep(0.5)
        demand = await client.connection.call(calls.GET_DEMAND, GetDemandRequest(namespace="default", task_queue="q"))
        return not (demand.queued or demand.running)

    await cluster.heal()
    async with cluster.client() as client, worker(client):
        await asyncio.gather(*(add(client) for _ in range(concurrency)))
        await eventually(drained, 3600)


async def measure(faults, repeats, sleeping):
    async def report(label, fault):
        pauses = sorted([pause for _ in range(repeats) for pause in await pause_from(fault, cluster)])
        print(f"{label}: 9 in 10 runs {pauses[len(pauses) * 9 // 10]:.2f} s, the last {pauses[-1]:.2f} s", flush=True)

    async with AsyncExitStack() as stack:
        cluster = Cluster(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for fault in faults:
            await report(fault.__name__.replace("_", " "), fault)
        for had, wanted in itertools.pairwise([0, *sleeping]):
            numbers = iter(range(had + 1, wanted + 1))
            await add_sleepers(cluster, lambda numbers=numbers: next(numbers, None))
            for fault in (kill, stop):
                await report(f"{fault.__name__}, with {wanted:,} sleeping runs", fault)
        await cluster.heal()
        before, ends = await cluster.owners(), time.monotonic() + SATURATED_SECONDS
        await add_sleepers(cluster, lambda: time.monotonic() < ends, concurrency=10_000)
        print(f"leases lost under 10,000 concurrent starts: {len(before - await cluster.owners())}")


@click.command(help=__doc__)
@click.option("--fault", "names", type=click.Choice([each.__name__ for each in FAULTS]), multiple=True)
@click.option("--repeats", default=3, show_default=True)
@click.option("--sleeping", default="1000,100000", show_default=True, help="Numbers of sleeping runs, or none.")
def main(names, repeats, sleeping):
    faults = [each for each in FAULTS if not names or each.__name__ in names]
    uvloop.run(measure(faults, repeats, [int(each) for each in sleeping.split(",") if each.isdecimal()]))


if __name__ == "__main__":
    main()

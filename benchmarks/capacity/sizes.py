"""The space that a run takes in etcd: the bytes of its keys and values, and its share of the defragmented file."""

import asyncio
import itertools
import random

from aetcd import rpc

import perdure
from benchmarks.capacity.many_runs import for_each
from perdure_protocol.tuning import Tuning
from perdure_protocol.util.units import SECOND
from tests.integration.controller.soak import has_reserve
from tests.integration.harness import EngineHarness, start, worker_for
from tests.support.etcd import Etcd
from tests.support.processes import eventually

PAYLOAD_BYTES = 100
DAY = 86_400
# Packing waits, so that closed runs can be measured first.
TUNING = Tuning(pack_after=2 * DAY * SECOND)


@perdure.activity
async def transform(value: str) -> str:
    return payload()


@perdure.workflow
async def pipeline(value: str, steps: int, sleeps: bool) -> str:
    for _ in range(steps):
        value = await transform(value)
    if sleeps:
        await asyncio.sleep(DAY)
    return value


def payload():
    return random.randbytes(PAYLOAD_BYTES // 2).hex()


async def store_size(harness):
    store = harness.server.store
    kept = await harness.keys()
    await store.call("compact", rpc.CompactionRequest(revision=await store.commit([]), physical=True), 600)
    await store.call("defragment", rpc.DefragmentRequest(), 600)
    file = (await store.call("status", rpc.StatusRequest())).dbSize
    return len(kept), sum(len(key) + len(value) for key, value in kept.items()), file


async def measure(directory, runs):
    print(f"For each of {runs} runs, with payloads of {PAYLOAD_BYTES} hexadecimal digits")
    for steps, sleeps in itertools.product((1, 10), (False, True)):
        with Etcd(directory / f"{steps}-{sleeps}", fsync=False) as etcd:
            async with EngineHarness(directory) as harness:
                client = await harness.start(etcd=(etcd.url,), worker=False, tuning=TUNING)
                await _measure(harness, client, runs, steps, sleeps)


async def _measure(harness, client, runs, steps, sleeps):
    await eventually(lambda: has_reserve(harness.server.store))
    empty = await store_size(harness)

    async def begin(number):
        await start(client, pipeline, payload(), steps, sleeps, id=f"order-{number:08}")

    async def report(state, containing, count):
        async def reached():
            await asyncio.sleep(1)
            return len(await harness.keys(containing)) == count and not await harness.keys("/active/")

        await eventually(reached, 600)
        keys, content, file = (
            (now - before) / runs for now, before in zip(await store_size(harness), empty, strict=True)
        )
        print(
            f"{steps:3} steps, {state:8}: {keys:4.0f} keys, {content:6.0f} bytes, {file:6.0f} in the file", flush=True
        )

    async with worker_for(client, workflows=[pipeline], activities=[transform]):
        await for_each(range(runs), begin)
        if sleeps:
            await report("sleeping", "/due/", runs)
            harness.skip(DAY)
        await report("closed" if sleeps else "short", "/closed/", runs)
        harness.skip(3 * DAY)
        await report("packed", "/events/", runs)

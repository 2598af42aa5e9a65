"""Offers four times what the engine can sustain: `python -m benchmarks.overload`."""

import asyncio
import time
from collections import Counter

import perdure
from benchmarks.capacity.many_runs import memory
from benchmarks.compare.drivers.perdure_workflows import count_to
from benchmarks.compare.load import CASES, WARM_UP_SECONDS, measure
from benchmarks.compare.setups import ProcessGroup, perdure_server, perdure_worker
from perdure_cli.long_running import run
from perdure_protocol.errors import ResourceExhausted

FACTOR = 4
PEAK_SECONDS, INTERVAL_SECONDS, INTERVALS = 5, 5, 3
TICK_SECONDS = 0.01


async def flood(client, steps, rate, server):
    """Starts come at a fixed rate, however the earlier ones fare, and one that is refused is not sent again."""
    outcomes = Counter()

    async def execute():
        try:
            counted = await client.execute(count_to, steps, task_queue="benchmark")
        except ResourceExhausted:
            outcomes["refused"] += 1
        else:
            assert counted == steps
            outcomes["finished"] += 1

    async with asyncio.TaskGroup() as group:
        for _ in range(INTERVALS):
            outcomes.clear()
            began, offered = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < INTERVAL_SECONDS:
                while offered < elapsed * rate:
                    offered += 1
                    group.create_task(execute())
                await asyncio.sleep(TICK_SECONDS)
            finished, refused = (outcomes[how] / elapsed for how in ("finished", "refused"))
            print(
                f"  offered {offered / elapsed:.0f}/s: finished {finished:.0f}/s ({finished * FACTOR / rate:.0%} of "
                f"the peak), told to retry {refused:.0f}/s; server {memory(server)}",
                flush=True,
            )


async def compare(address, case, server):
    async with await perdure.Client.connect(address, patience=0) as client:

        def execute(id, steps):
            return client.execute(count_to, steps, id=id, task_queue="benchmark")

        await measure(execute, case, WARM_UP_SECONDS, {})
        peak = (await measure(execute, case, PEAK_SECONDS, {}))["per_second"]
        print(f"Workflows of {case.steps}: the peak is {peak:.0f}/s; server {memory(server)}", flush=True)
        await flood(client, case.steps, FACTOR * peak, server)


for name in ("one-step", "ten-steps"):
    with ProcessGroup() as processes:
        address = perdure_server(processes)
        perdure_worker(processes, address)
        run(compare(address, CASES[name], processes.by_role["server"]))

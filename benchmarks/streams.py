"""How soon a published item reaches a reader, and how many one stream carries: `python -m benchmarks.streams`."""

import asyncio
import statistics
import time

import perdure
from benchmarks.compare.setups import ProcessGroup, perdure_server, perdure_worker
from perdure_cli.long_running import run

RATES = (50, 1_000, 5_000, 20_000)
SECONDS = 5

stamps = perdure.Stream[float]("stamps")


@perdure.activity
async def publish_stamps(per_second: int, seconds: float) -> None:
    """Each item is the time at which it was published."""
    began, published = time.time(), 0
    while (elapsed := time.time() - began) < seconds:
        while published < elapsed * per_second:
            stamps.publish(time.time())
            published += 1
        await asyncio.sleep(max(1 / per_second, 0.001))


@perdure.workflow
async def stamped(per_second: int, seconds: float) -> None:
    await publish_stamps(per_second, seconds)


async def measure(address):
    async with await perdure.Client.connect(address) as client:
        await client.execute(stamped, 100, 0.2, task_queue="benchmark")
        for rate in RATES:
            handle = await client.start(stamped, rate, SECONDS, task_queue="benchmark")
            times = [(item.value, time.time()) async for item in handle.stream(stamps)]
            await handle.result()
            delays = statistics.quantiles([(read - published) * 1000 for published, read in times], n=100)
            print(
                f"offered {rate}/s: read {len(times) / (times[-1][1] - times[0][0]):.0f}/s, "
                f"median {delays[49]:.1f} ms, p99 {delays[98]:.1f} ms; "
                f"{len(times)} items in {(await handle.describe()).history_length} events",
                flush=True,
            )


if __name__ == "__main__":
    with ProcessGroup() as processes:
        address = perdure_server(processes)
        perdure_worker(processes, address, module="benchmarks.streams")
        run(measure(address))

"""How long the web page takes with 100,000 runs and a 50,000-event history: python -m benchmarks.page_scale"""

import asyncio
import sys
import time

import aiohttp
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

import perdure
from perdure_cluster.keys import SUMMARIES
from perdure_cluster.store.interface import Put
from perdure_protocol.conversions import timestamp
from perdure_server.serve import serve
from perdure_server.settings import Settings

RUNS = 100_000
# Each is six events.
STEPS = 8333
PAGES = [
    "runs",
    "runs?status=Failed&type=type-3",
    "runs?id=order-9999",
    "run?id=long",
    "run?id=long&page=40",
    "events?id=long&from=25000",
    "rerun?id=long",
]


@perdure.activity
async def step(number: int) -> dict[str, int]:
    return {"number": number}


@perdure.workflow
async def long(steps: int) -> None:
    for number in range(steps):
        await step(number)


def summary(number: int, now: int) -> Put:
    started = now - number * 10**9
    info = WorkflowExecutionInfo(task_queue="orders", status=(1, 2, 2, 2, 3)[number % 5], start_time=timestamp(started))
    info.execution.workflow_id, info.execution.run_id, info.type.name = f"order-{number}", "1", f"type-{number % 7}"
    if number % 5:
        info.close_time.FromNanoseconds(started + 10**8)
    return Put(SUMMARIES + f"default/order-{number}/1".encode(), info.SerializeToString())


async def main() -> None:
    async with serve(Settings(listen="127.0.0.1:0", http="127.0.0.1:0", embedded_database=False)) as server:
        client = perdure.Client(server.frontend)
        async with perdure.Worker(client, task_queue="long", workflows=[long], activities=[step]):
            await client.execute(long, STEPS, id="long", task_queue="long")
        for start in range(0, RUNS, 100):
            await server.store.commit([summary(number, time.time_ns()) for number in range(start, start + 100)])
            await asyncio.sleep(0)
        print(f"{RUNS:,} runs, and a history of {(await client.handle('long').describe()).history_length:,} events")
        async with aiohttp.ClientSession(f"http://{server.http_address}", raise_for_status=True) as session:
            for page in PAGES:
                figures = []
                for which in ("first", "again"):
                    began, cpu = time.perf_counter(), time.process_time()
                    body = await (await session.get(f"/{page}")).read()
                    wall, cpu = time.perf_counter() - began, time.process_time() - cpu
                    figures.append(f"{which} {wall * 1000:6.0f} ms ({cpu * 1000:5.0f} ms of CPU)")
                print(f"{page:32} {', '.join(figures)}, {len(body) >> 10} KiB", flush=True)
        if "--stay" in sys.argv:
            print(f"Serving on {server.address}, and the page at http://{server.http_address}", flush=True)
            await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())

import asyncio
from collections import Counter

import perdure
from perdure.worker import completion
from tests.support.processes import eventually


def worker_named(name, client, steps):
    @perdure.activity
    async def step() -> None:
        steps[name] += 1
        await asyncio.sleep(0.02)

    @perdure.workflow
    async def stepping(times: int) -> None:
        for _ in range(times):
            await step()

    return perdure.Worker(client, task_queue="q", workflows=[stepping], activities=[step], grace=0, replay_gate=False)


async def test_runs_that_never_pause_spread_to_a_new_worker(server, monkeypatch):
    monkeypatch.setattr(completion, "REBALANCE_SECONDS", 0.5)
    client, steps = perdure.Client(server.frontend), Counter()
    async with worker_named("old", client, steps):
        handles = [await client.start("stepping", 100_000, task_queue="q") for _ in range(8)]
        await eventually(lambda: steps["old"] > 40)
        async with worker_named("new", client, steps):
            await eventually(lambda: steps["new"] > 100)
        for handle in handles:
            await handle.terminate()


async def test_workers_take_new_runs_in_turn_however_many_polls_the_first_has_open(server):
    client, steps = perdure.Client(server.frontend), Counter()
    async with worker_named("old", client, steps), worker_named("new", client, steps):
        while not (steps["old"] and steps["new"]):
            await client.execute("stepping", 1, task_queue="q")
        steps.clear()
        for _ in range(10):
            await client.execute("stepping", 1, task_queue="q")
    assert min(steps["old"], steps["new"]) >= 4

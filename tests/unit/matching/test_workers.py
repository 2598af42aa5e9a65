import asyncio

from temporalio.api.worker.v1 import WorkerHeartbeat

from perdure_matching import workers
from perdure_protocol.calls.workers import LIST, RECORD_HEARTBEAT
from perdure_protocol.endpoint import Handlers
from perdure_protocol.util.clock import Clock
from tests.support.virtual_time import run_in_virtual_time


class Registry(workers.WorkerRegistry):
    def __init__(self):
        super().__init__(Clock())
        self.handlers = Handlers()
        self.register(self.handlers)

    async def hear(self, namespace, *keys, padding=0):
        beats = [WorkerHeartbeat(worker_instance_key=key, worker_identity="x" * padding) for key in keys]
        await self.handlers.call(
            RECORD_HEARTBEAT, RECORD_HEARTBEAT.request(namespace=namespace, worker_heartbeat=beats)
        )

    async def keys(self, namespace):
        listed = await self.handlers.call(LIST, LIST.request(namespace=namespace))
        return [each.worker_heartbeat.worker_instance_key for each in listed.workers_info]


def test_a_silent_worker_is_forgotten():
    async def main():
        registry = Registry()
        await registry.hear("shop", "alive", "dead")
        await asyncio.sleep(workers.SILENCE_SECONDS - 1)
        await registry.hear("shop", "alive")
        registry.forget_silent()
        assert await registry.keys("shop") == ["dead", "alive"]
        await asyncio.sleep(2)
        registry.forget_silent()
        assert (await registry.keys("shop"), await registry.keys("other")) == (["alive"], [])

    run_in_virtual_time(main())


async def test_memory_is_bounded_at_the_expense_of_the_largest_namespaces(monkeypatch):
    monkeypatch.setattr(workers, "NAMESPACE_BYTES", 105_000)
    monkeypatch.setattr(workers, "TOTAL_BYTES", 150_000)
    registry, many = Registry(), [f"{number}" for number in range(100)]
    await registry.hear("small", "only")
    await registry.hear("first", *many, padding=10_000)
    assert await registry.keys("first") == many[-10:]
    await registry.hear("second", *many, padding=10_000)
    assert await registry.keys("first") == await registry.keys("second") == many[-7:]
    assert await registry.keys("small") == ["only"]

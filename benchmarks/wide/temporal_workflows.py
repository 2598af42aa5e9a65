"""The same workflows, on Temporal's SDK."""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow

MIB = 1 << 20


@activity.defn
async def echo(value: int) -> int:
    return value


@activity.defn
async def echo_bytes(value: bytes) -> bytes:
    return value


def _call(function, value):
    return workflow.execute_activity(function, value, start_to_close_timeout=timedelta(minutes=5))


@workflow.defn(name="inbox")
class Inbox:
    def __init__(self):
        self.held = []

    @workflow.run
    async def run(self, size: int) -> int:
        await workflow.wait_condition(lambda: len(self.held) >= size)
        return size

    @workflow.signal
    def item(self, value: int) -> None:
        self.held.append(value)

    @workflow.query
    def count(self) -> int:
        return len(self.held)

    @workflow.update
    def add(self, value: int) -> int:
        self.held.append(value)
        return len(self.held)


@workflow.defn(name="timers")
class Timers:
    @workflow.run
    async def run(self, size: int) -> int:
        return len(await asyncio.gather(*(asyncio.sleep(0.001 + number / 1e6) for number in range(size))))


@workflow.defn(name="leaf")
class Leaf:
    @workflow.run
    async def run(self, value: int) -> int:
        return value


@workflow.defn(name="children")
class Children:
    @workflow.run
    async def run(self, size: int) -> int:
        return sum(await asyncio.gather(*(workflow.execute_child_workflow(Leaf.run, 1) for _ in range(size))))


@workflow.defn(name="fan_out")
class FanOut:
    @workflow.run
    async def run(self, size: int) -> int:
        return sum(await asyncio.gather(*(_call(echo, 1) for _ in range(size))))


@workflow.defn(name="payloads")
class Payloads:
    @workflow.run
    async def run(self, size: int) -> int:
        return sum([len(await _call(echo_bytes, bytes(MIB))) for _ in range(size)]) // MIB


WORKFLOWS = [Inbox, Timers, Leaf, Children, FanOut, Payloads]
ACTIVITIES = [echo, echo_bytes]

"""The ways in which users reach the engine. Each has a method for every feature that it offers, which takes a size."""

import asyncio
import json
import subprocess
import uuid

import perdure
from benchmarks.compare.drivers.with_perdure import publish
from tests.support.tools import PERDURE

QUEUE, TEMPORAL_QUEUE = "wide", "wide-temporal"
EVENTS_PER_STEP = 6


class WrongResult(Exception):
    pass


def expect(found, wanted):
    if found != wanted:
        raise WrongResult(f"Expected {wanted}, and got {found!r}")


def history_id(events):
    return f"history-{events}"


class Runtime:
    def __init__(self, client):
        self.client = client

    def start(self, name, size, id=None):
        return self.client.start(name, size, id=id, task_queue=QUEUE)

    def update(self, handle):
        return handle.update("add", 1)

    async def run_to_completion(self, name, size, id=None):
        expect(await (await self.start(name, size, id)).result(), size)

    async def signals(self, size):
        handle = await self.start("inbox", size)
        for _ in range(size):
            await handle.signal("item", 1)
        expect(await handle.result(), size)

    async def queries(self, size):
        handle = await self.start("inbox", 1)
        for _ in range(size):
            expect(await handle.query("count"), 0)

    async def updates(self, size):
        handle = await self.start("inbox", size + 1)
        for number in range(size):
            expect(await self.update(handle), number + 1)

    def timers(self, size):
        return self.run_to_completion("timers", size)

    def children(self, size):
        return self.run_to_completion("children", size)

    def fan_out(self, size):
        return self.run_to_completion("fan_out", size)

    def payloads(self, size):
        return self.run_to_completion("payloads", size)

    def write_history(self, events):
        return self.run_to_completion("steps", events // EVENTS_PER_STEP, history_id(events))

    async def read_history(self, events):
        expect(len((await self.client.handle(history_id(events)).history()).events) >= events, True)

    async def cold_replay(self, events):
        """A worker keeps no closed run, so it must fetch and replay one to answer a query."""
        await self.client.handle(history_id(events)).query("__stack_trace")


class Temporal(Runtime):
    write_history = cold_replay = None

    def start(self, name, size, id=None):
        return self.client.start_workflow(name, size, id=id or uuid.uuid4().hex, task_queue=TEMPORAL_QUEUE)

    def update(self, handle):
        return handle.execute_update("add", 1)

    async def read_history(self, events):
        expect(len((await self.client.get_workflow_handle(history_id(events)).fetch_history()).events) >= events, True)


class Definition:
    """The steps of a WorkflowDefinition, without the API server, whose own time `operator_scale` gives."""

    def __init__(self, client: perdure.Client):
        self.client = client

    async def _for_each(self, size, step, parallelism):
        each = {"name": "each", "forEach": {"items": "${input}", "parallelism": parallelism}, **step}
        name = f"each-{uuid.uuid4().hex}"
        await publish(self.client, name, {"taskQueue": QUEUE, "steps": [each], "output": "${size(steps.each.output)}"})
        return await self.client.start(name, [1] * size, task_queue=QUEUE)

    async def signals(self, size):
        handle = await self._for_each(size, {"waitForSignal": {"name": "item"}}, 1)
        for _ in range(size):
            await handle.signal("item", 1)
        expect(await handle.result(), size)

    async def _in_parallel(self, size, step):
        expect(await (await self._for_each(size, step, min(size, 1000))).result(), size)

    def timers(self, size):
        return self._in_parallel(size, {"sleep": "1ms"})

    def children(self, size):
        return self._in_parallel(size, {"workflow": {"name": "leaf", "input": "${item}"}})

    def fan_out(self, size):
        return self._in_parallel(size, {"activity": {"name": "echo", "input": "${item}"}})


class CommandLine:
    def __init__(self, address):
        self._address = address

    async def run(self, *arguments):
        command = [*PERDURE, *arguments, "--address", self._address]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True)
        if done.returncode:
            raise WrongResult(done.stderr)
        return done.stdout

    async def fan_out(self, size):
        expect(json.loads(await self.run("start", "fan_out", "--task-queue", QUEUE, "-i", str(size), "--wait")), size)

    async def read_history(self, events):
        expect((await self.run("history", history_id(events))).count(b"activity echo"), events // EVENTS_PER_STEP)

    async def cold_replay(self, events):
        await self.run("query", history_id(events), "__stack_trace")

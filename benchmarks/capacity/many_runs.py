"""Measures a History process with very many runs. They are driven by raw API calls, which cost the least."""

import asyncio
import contextlib
import re
import statistics
import sys
import time
from pathlib import Path

from temporalio.api.command.v1 import Command
from temporalio.api.enums.v1 import CommandType, EventType

from perdure_cluster.keys import CLAIMS, shard_prefix
from perdure_cluster.store.etcd import EtcdStore
from perdure_cluster.store.interface import prefix_range
from perdure_cluster.store.reader import BatchedReader
from perdure_protocol import calls
from perdure_protocol.errors import NotFound
from perdure_protocol.limits import MIB
from perdure_protocol.names import SHARDS
from perdure_protocol.stream.client import StreamEndpoint
from perdure_protocol.tuning import DEFAULT_TUNING
from perdure_protocol.util.background import retry_forever
from tests.support.etcd import Etcd
from tests.support.processes import Process, eventually
from tests.support.tools import REPOSITORY
from tests.workload.processes import Server

DAY = 86_400
FEW = 1000
CONCURRENCY = 256
TRIALS = 3
QUEUE = {"name": "capacity"}

SLEEP = Command(
    command_type=CommandType.COMMAND_TYPE_START_TIMER,
    start_timer_command_attributes={"timer_id": "1", "start_to_fire_timeout": {"seconds": DAY}},
)
FINISH = Command(
    command_type=CommandType.COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION, complete_workflow_execution_command_attributes={}
)


def memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    now, peak = (int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 // 10**6 for field in ("VmRSS", "VmHWM"))
    return f"{now} MB (peak {peak} MB)"


async def for_each(numbers, act):
    async def work(shared):
        for number in shared:
            await act(number)

    shared = iter(numbers)
    await asyncio.gather(*(work(shared) for _ in range(CONCURRENCY)))


class Testbed:
    def __init__(self, directory, stack):
        self._directory = directory
        self._stack = stack
        self.never_slept = 0
        self.etcd = stack.enter_context(Etcd(directory))
        self.controller = self.add_controller("controller")
        roles = ("--role", "frontend", "--role", "matching")
        self.others = stack.enter_context(Server(directory, "--etcd", self.etcd.url, *roles))
        self._endpoint, self._store = StreamEndpoint(self.others.address), EtcdStore([self.etcd.url])
        stack.push_async_callback(self._endpoint.close)
        stack.push_async_callback(self._store.close)

    def add_controller(self, name, seconds_ahead=0):
        command = [sys.executable, "-m", "benchmarks.capacity.controller", self.etcd.url, seconds_ahead]
        process = Process(command, self._directory / f"{name}.log", ready="Serving on", cwd=REPOSITORY)
        return self._stack.enter_context(process)

    def call(self, call, **fields):
        request = call.request(namespace="default", **fields)
        return retry_forever(lambda: self._endpoint.call(call, request), max_pause=0.05)

    def start(self, number, **fields):
        id = f"run-{number}"
        fields |= {"workflow_id": id, "request_id": id, "workflow_type": {"name": "any"}, "task_queue": QUEUE}
        return self.call(calls.START, **fields)

    async def answer(self, task, command):
        """False if the task has timed out, and so will come again."""
        try:
            await self.call(calls.COMPLETE_WORKFLOW_TASK, task_token=task.task_token, commands=[command])
        except NotFound:
            return False
        return True

    async def put_to_sleep(self, number):
        started = await self.start(number, request_eager_execution=True, workflow_task_timeout={"seconds": 120})
        task = started.eager_workflow_task
        if not task.task_token or not await self.answer(task, SLEEP):
            # Its first task will time out and be given to `drain`.
            self.never_slept += 1

    async def drain(self, count):
        """Finishes that many runs. Returns how many of them had been woken by a timer."""
        woken, all_done = {}, asyncio.Event()

        async def work():
            while True:
                task = await self.call(calls.POLL_WORKFLOW_TASK, task_queue=QUEUE, identity="capacity")
                if task.task_token:
                    # An answer that was sent twice is refused the second time, so the count is checked below.
                    await self.answer(task, FINISH)
                    kinds = [event.event_type for event in task.history.events]
                    woken[task.workflow_execution.workflow_id] = EventType.EVENT_TYPE_TIMER_FIRED in kinds
                    if len(woken) == count:
                        all_done.set()

        async def all_closed():
            (page,) = await self._store.read([prefix_range(b"/perdure/closed/default/2/", 1)])
            await asyncio.sleep(0.5)
            return page.total == count

        async with asyncio.TaskGroup() as group:
            pollers = [group.create_task(work()) for _ in range(CONCURRENCY)]
            await all_done.wait()
            await eventually(all_closed, 300)
            for poller in pollers:
                poller.cancel()
        return sum(woken.values())

    async def until_all_passivated(self):
        async def all_passivated():
            ranges = [prefix_range(shard_prefix(shard) + b"active/", 1) for shard in range(SHARDS)]
            await asyncio.sleep(0.5)
            return not any(page.total for page in await BatchedReader(self._store).read(*ranges))

        await eventually(all_passivated, 300)

    async def until_served(self):
        """Waits until a run of each shard has been read."""
        numbers = {DEFAULT_TUNING.shard_of("default", f"run-{number}"): number for number in range(FEW)}.values()
        await for_each(numbers, lambda number: self.call(calls.DESCRIBE, execution={"workflow_id": f"run-{number}"}))

    async def seconds_to_restart(self):
        await asyncio.to_thread(self.controller.stop)
        began = time.monotonic()
        await asyncio.to_thread(self.controller.start)
        await self.until_served()
        return time.monotonic() - began

    async def seconds_to_take_over(self):
        async def shared():
            (page,) = await self._store.read([prefix_range(CLAIMS)])
            return page.total == SHARDS and len({item.value for item in page.items}) == 2

        second = await asyncio.to_thread(self.add_controller, "second")
        await eventually(shared)
        await self.until_served()
        began = time.monotonic()
        second.kill()
        await self.until_served()
        return time.monotonic() - began

    def report(self, when):
        used = self.etcd.metric("etcd_mvcc_db_total_size_in_use_in_bytes") / MIB
        print(
            f"{when}: controller {memory(self.controller)}; Frontend and Matching {memory(self.others)}; "
            f"etcd uses {used:.0f} MiB",
            flush=True,
        )


async def asleep(directory, stack, runs):
    testbed, began = Testbed(directory, stack), time.monotonic()
    await for_each(range(runs), testbed.put_to_sleep)
    await testbed.until_all_passivated()
    testbed.report(f"{runs:,} asleep after {time.monotonic() - began:.0f} s")
    return testbed


async def restart(directory, runs):
    """The trials alternate between the two stores, so that other load on the machine affects both alike."""
    async with contextlib.AsyncExitStack() as stack:
        testbeds = {count: await asleep(directory / str(count), stack, count) for count in (runs, FEW)}
        for what, trial in (("restart", Testbed.seconds_to_restart), ("takeover", Testbed.seconds_to_take_over)):
            rounds = [[await trial(testbed) for testbed in testbeds.values()] for _ in range(TRIALS)]
            for count, times in zip(testbeds, zip(*rounds, strict=True), strict=True):
                each = ", ".join(f"{seconds:.2f}" for seconds in times)
                print(f"{what} with {count:,}: median {statistics.median(times):.2f} s ({each})", flush=True)


async def sleeping(directory, runs):
    async with contextlib.AsyncExitStack() as stack:
        testbed = await asleep(directory, stack, runs)
        await asyncio.to_thread(testbed.controller.stop)
        testbed.controller = await asyncio.to_thread(testbed.add_controller, "later", 2 * DAY)
        began = time.monotonic()
        woken = await testbed.drain(runs)
        testbed.report(f"{woken:,} woken at once and finished in {time.monotonic() - began:.0f} s")
        assert woken >= runs - testbed.never_slept


async def backlog(directory, runs):
    async with contextlib.AsyncExitStack() as stack:
        testbed = Testbed(directory, stack)
        began = time.monotonic()
        await for_each(range(runs), testbed.start)
        await testbed.until_all_passivated()
        queued = (await testbed.call(calls.GET_DEMAND, task_queue=QUEUE["name"])).queued
        testbed.report(f"{queued:,} tasks waiting after {time.monotonic() - began:.0f} s")
        began = time.monotonic()
        await testbed.drain(runs)
        testbed.report(f"{runs:,} drained in {time.monotonic() - began:.0f} s")

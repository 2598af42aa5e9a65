"""Random concurrent workflows. Recorded histories depend on these: add seeds or programs, and change none."""

import asyncio
import contextlib
import hashlib
import random
import time
import uuid
from asyncio import Semaphore, TaskGroup, as_completed, gather, wait, wait_for
from datetime import UTC, datetime

import perdure
from tests.support.histories import Recorder

nudge = perdure.Signal[int]("nudge")

LEAVES = ["call", "call", "call", "sleep", "turn", "chance", "listen", "produce", "consume", "await_count", "notify"]
BRANCHES = [
    *("sequence", "gathered", "waited", "in_completion_order", "grouped", "timed", "bounded"),
    *("locked", "limited", "cancelled", "shielded", "cleaned_up", "reawaited"),
]


def generate(chooser, depth, name="n"):
    if not depth or (len(name) > 1 and chooser.random() < 0.15):
        return chooser.choice(LEAVES), name, chooser.randrange(1, 6), []
    children = [generate(chooser, depth - 1, f"{name}{index}") for index in range(chooser.randrange(2, 5))]
    return chooser.choice(BRANCHES), name, chooser.randrange(1, 6), children


class Program:
    def __init__(self):
        self.trace = []
        self.lock = asyncio.Lock()
        self.permits = Semaphore(2)
        self.queue = asyncio.Queue(2)
        self.changed = asyncio.Condition()

    async def run(self, node):
        kind, name, number, children = node
        try:
            value = await getattr(self, kind)(name, number, children)
        except BaseException as error:
            self.trace.append((name, type(error).__name__))
            if number > 3 or not isinstance(error, perdure.Failure | TimeoutError | ExceptionGroup):
                raise
        else:
            self.trace.append((name, value))
        return name

    def tasks(self, children):
        return [asyncio.create_task(self.run(child)) for child in children]

    async def call(self, name, number, children):
        return await perdure.activity_named(name, cancellation=["request", "wait", "abandon"][number % 3])()

    async def sleep(self, name, number, children):
        await asyncio.sleep(number)

    async def turn(self, name, number, children):
        for _ in range(number):
            await asyncio.sleep(0)

    async def chance(self, name, number, children):
        return random.random(), random.randrange(99), str(uuid.uuid4()), time.time(), datetime.now(UTC).isoformat()

    async def listen(self, name, number, children):
        return await wait_for(nudge.receive(), number)

    async def produce(self, name, number, children):
        await wait_for(self.queue.put(name), number)

    async def consume(self, name, number, children):
        return await wait_for(self.queue.get(), number)

    async def await_count(self, name, number, children):
        goal = len(self.trace) + number
        await wait_for(perdure.wait_until(lambda: len(self.trace) >= goal), number)

    async def notify(self, name, number, children):
        async with self.changed:
            if number % 2:
                self.changed.notify()
            else:
                await wait_for(self.changed.wait(), number)

    async def sequence(self, name, number, children):
        return [await self.run(child) for child in children]

    async def gathered(self, name, number, children):
        outcomes = await gather(*map(self.run, children), return_exceptions=number % 2 == 0)
        return [outcome if isinstance(outcome, str) else type(outcome).__name__ for outcome in outcomes]

    async def waited(self, name, number, children):
        when = [asyncio.FIRST_COMPLETED, asyncio.FIRST_EXCEPTION, asyncio.ALL_COMPLETED][number % 3]
        futures = {*self.tasks(children[1:]), gather(self.run(children[0]))}
        done, pending = await wait(futures, timeout=number, return_when=when)
        for future in pending:
            future.cancel()
        return [future.cancelled() or type(future.exception()).__name__ for future in done]

    async def in_completion_order(self, name, number, children):
        return [await each for each in as_completed([self.run(child) for child in children], timeout=number * 3)]

    async def grouped(self, name, number, children):
        async with TaskGroup() as group:
            for child in children[1:]:
                group.create_task(self.run(child))
            await self.run(children[0])

    async def timed(self, name, number, children):
        async with asyncio.timeout(number):
            return await self.gathered(name, number, children)

    async def bounded(self, name, number, children):
        return await wait_for(self.grouped(name, number, children), number)

    async def holding(self, guard, child):
        async with asyncio.timeout(20), guard:
            await self.run(child)

    async def locked(self, name, number, children):
        await gather(*(self.holding(self.lock, child) for child in children))

    async def limited(self, name, number, children):
        await gather(*(self.holding(self.permits, child) for child in children))

    async def cancelled(self, name, number, children):
        tasks = self.tasks(children[1:])
        await self.run(children[0])
        for task in set(tasks):
            task.cancel()
        await wait(tasks)

    async def shielded(self, name, number, children):
        await wait_for(asyncio.shield(self.sequence(name, number, children)), number)

    async def cleaned_up(self, name, number, children):
        try:
            await self.gathered(name, number, children[1:])
        finally:
            await self.run(children[0])

    async def reawaited(self, name, number, children):
        tasks = self.tasks(children)
        await wait(tasks)
        await gather(*tasks)


@perdure.workflow
async def random_program(seed: int) -> None:
    program = Program()
    with contextlib.suppress(perdure.Failure, TimeoutError, ExceptionGroup, asyncio.CancelledError):
        await program.run(generate(random.Random(seed), 3))
    # Replay compares activities' names, so this checks every value and the order of every step.
    await perdure.activity_named(_hashed(program.trace))()


@perdure.activity
async def echo(value: str) -> str:
    return value


@perdure.workflow
async def every_feature(is_parent: bool) -> None:
    """For the events that only a real server writes."""
    if not is_parent:
        await nudge.receive()
        return
    updated = asyncio.Event()

    @perdure.Update("echo").handler
    async def on_echo(value: str) -> str:
        await echo(value)
        updated.set()
        return value

    seen = [perdure.patched("first"), await echo("a"), str(uuid.uuid4()), perdure.now(), perdure.info().history_bytes]
    perdure.upsert_memo({"stage": 1})
    perdure.upsert_search_attributes({"TemporalChangeVersion": ["first"]})
    await updated.wait()
    seen.append(await nudge.receive())
    child = await every_feature.start(False)
    await nudge.send(child.id, 1)
    await child.result()
    with contextlib.suppress(TimeoutError):
        await wait_for(every_feature(False), 60)
    with contextlib.suppress(TimeoutError):
        await wait_for(perdure.activity_named(_hashed(seen), task_queue="nobody")(), 0.01)
    perdure.continue_as_new(False)


def _hashed(values):
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def record(seed):
    """Runs a program to its end, with outcomes in random order and batches. Returns its history and commands."""
    chooser = random.Random(seed)
    with Recorder(random_program, seed, run_id=f"run-{seed}") as run:
        commands = run.task()
        while not run.closing:
            assert run.activities or run.timers, f"The program of seed {seed} waits for nothing."
            for _ in range(chooser.randrange(1, 4)):
                draw = chooser.random()
                if draw < 0.01:
                    run.cancel()
                elif draw < 0.1:
                    run.signal("nudge", chooser.randrange(99))
                elif run.timers and (draw < 0.3 or not run.activities):
                    run.fire()
                elif run.activities and draw < 0.42:
                    run.fail(chooser.choice(list(run.activities)))
                elif run.activities:
                    run.complete(chooser.choice(list(run.activities)), chooser.randrange(99))
            commands += run.task()
        return run.history, commands


def digest(seeds):
    return _hashed([record(seed)[1] for seed in seeds])

"""The code that workers run, in the simulation and under real faults."""

import asyncio
import contextlib
import os

import perdure

item = perdure.Signal[str]("item")
finish = perdure.Signal[None]("finish")
add = perdure.Update[[str], int]("add")
total = perdure.Query[[], int]("total")
progress = perdure.Stream[str]("progress")

JOURNAL_VARIABLE = "WORKLOAD_JOURNAL"


def note(line):
    with open(os.environ[JOURNAL_VARIABLE], "a") as journal:
        journal.write(line + "\n")


# The timeout is longer than any test, so a task that gets lost is not rescued by it.
@perdure.activity(timeout=86_400, retry=perdure.RetryPolicy(initial_interval=0.2, max_interval=1))
async def work(seconds: float = 0, failures: int = 0, size: int = 0, hangs: str = "") -> str:
    """The result names the attempt that made it. `hangs` is the timeout that its first attempt outlasts."""
    info = perdure.activity_info()
    attempt = f"{info.run_id} {info.activity_id} {info.attempt}"
    note(attempt)
    if seconds:
        perdure.heartbeat(info.attempt)
        await asyncio.sleep(seconds)
    if hangs and info.attempt == 1:
        # The attempt ignores its cancellation, so its result arrives after the timeout.
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(3)
    if info.attempt <= failures:
        raise perdure.ApplicationError("Not yet")
    return attempt.ljust(size)


async def _run_step(step):
    if isinstance(step, dict):
        limits = {step["hangs"]: 1} if "hangs" in step else {}
        return (await work.options(**limits)(**step)).rstrip()
    await asyncio.sleep(step)
    return None


@perdure.workflow
async def sequence(steps: list) -> list:
    """A step is an activity's arguments, or the seconds to sleep."""
    return [await _run_step(step) for step in steps]


@perdure.workflow
async def fan_out(steps: list) -> list:
    return list(await asyncio.gather(*map(_run_step, steps)))


@perdure.workflow
async def collector(items: list, per_run: int, busy: bool) -> list:
    """Gathers items until the one named "end", and continues as new after every few."""
    for _ in range(per_run):
        if (received := (await item.receive()).rstrip()) == "end":
            return [*items, *item.drain()]
        items.append(received)
        if busy:
            await work()
    return perdure.continue_as_new(items, per_run, busy)


@perdure.workflow
async def counter(added: list, per_run: int, busy: bool) -> list:
    enough = len(added) + per_run

    @add.handler
    async def handle(name: str) -> int:
        if busy:
            await work()
        added.append(name)
        return len(added)

    @add.validator
    def validate(name: str) -> None:
        if not name:
            raise perdure.ApplicationError("It has no name")

    total.handler(lambda: len(added))
    await perdure.wait_until(lambda: (finish.unread() or len(added) >= enough) and not perdure.info().updates_running)
    return added if finish.drain() else perdure.continue_as_new(added, per_run, busy)


@perdure.workflow
async def accumulator(sum_so_far: int) -> int:
    """Continues as new at each item, without waiting for its updates."""

    @add.handler
    async def handle(name: str) -> int:
        nonlocal sum_so_far
        await work()
        sum_so_far += 1
        return sum_so_far

    return sum_so_far if await item.receive() == "end" else perdure.continue_as_new(sum_so_far)


@perdure.workflow
async def reporter(parent: str, name: str, steps: list) -> str:
    await item.send(parent, name)
    await fan_out.function(steps)
    return await item.receive()


@perdure.workflow
async def parent(count: int, steps: list) -> dict:
    """Each child signals, is signalled, and returns the signal that it received."""
    id = perdure.info().workflow_id
    names = [f"{id}/{number}" for number in range(count)]
    children = await asyncio.gather(*(reporter.options(id=name).start(id, name, steps) for name in names))
    clashed = False
    try:
        await reporter.options(id=names[0]).start(id, "impostor", [])
    except perdure.AlreadyStarted:
        clashed = True
    heard = [await item.receive() for _ in names]
    for name in names:
        await item.send(name, f"for {name}")
    results = [await child.result() for child in children]
    return {"clashed": clashed, "heard": sorted(heard + item.drain()), "results": results}


@perdure.workflow
async def waiter(children: int, seconds: float) -> None:
    """Never ends by itself, and runs an activity to clean up if it is cancelled."""
    try:
        for number in range(children):
            await waiter.options(id=f"{perdure.info().workflow_id}/{number}").start(0, seconds)
        await work(seconds)
        await asyncio.sleep(86_400)
    except asyncio.CancelledError:
        await work()
        raise


@perdure.workflow
async def early_closing_parent(children: int, seconds: float) -> None:
    """Ends without waiting for its children's starts to be recorded."""
    id = perdure.info().workflow_id
    starts = asyncio.gather(*(waiter.options(id=f"{id}/{number}").start(0, seconds) for number in range(children)))
    await asyncio.wait([starts], timeout=seconds)


@perdure.workflow
async def single_child_parent(steps: list) -> list:
    """The timer lets the second workflow task run before the child's start is recorded."""
    child = sequence.options(id=f"{perdure.info().workflow_id}/child")
    results, _ = await asyncio.gather(child(steps), asyncio.sleep(0.001))
    return results


@perdure.workflow
async def racer(seconds: float) -> str:
    """A timer against a signal. The loser must not be lost, or fire later."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await item.receive()
    return await item.receive()


@perdure.workflow
async def retried(failures: int) -> int:
    await work()
    if (attempt := perdure.info().attempt) <= failures:
        raise perdure.ApplicationError("Not yet")
    return attempt


@perdure.activity(timeout=86_400, retry=perdure.RetryPolicy(initial_interval=0.2, max_interval=1))
async def narrate(name: str, pauses: list[float], step: dict) -> str:
    for number, pause in enumerate(pauses):
        progress.publish(f"{name}.{number}")
        await asyncio.sleep(pause)
    return await work(**step)


@perdure.workflow
async def narrator(run: int, runs: int, pauses: list[float], step: dict) -> None:
    """Publishes before, from and after two activities that run at once, and then continues as new."""
    progress.publish(f"{run} begins")
    await asyncio.gather(*(narrate(f"{run}{side}", pauses, step) for side in "ab"))
    progress.publish(f"{run} ends")
    if run + 1 < runs:
        perdure.continue_as_new(run + 1, runs, pauses, step)


MENDED_TIMEOUT = 77_777


@perdure.activity(timeout=86_400, retry=perdure.RetryPolicy(initial_interval=0.2, max_interval=1))
async def broken(seconds: float) -> str:
    """Fails until its timeout has been changed. It is not in the journal, since a reset repeats attempts' numbers."""
    info = perdure.activity_info()
    perdure.heartbeat(info.attempt)
    await asyncio.sleep(seconds)
    if info.timeout.total_seconds() != MENDED_TIMEOUT:
        raise perdure.ApplicationError("Not mended")
    return f"{info.run_id} {info.activity_id} {info.attempt}"


@perdure.workflow
async def needs_mending(seconds: float) -> str:
    return await broken(seconds)


WORKFLOWS = [
    sequence,
    fan_out,
    collector,
    counter,
    accumulator,
    reporter,
    parent,
    waiter,
    early_closing_parent,
    single_child_parent,
    racer,
    retried,
    narrator,
    needs_mending,
]

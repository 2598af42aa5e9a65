"""How fast `perdure import` moves short runs from a real Temporal server: `python -m benchmarks.importing [RUNS]`.

For comparison, it first times how fast that server can be read, and how fast it terminates runs.
"""

import asyncio
import os
import subprocess
import sys
import time

from benchmarks.compare.load import cpu_seconds
from benchmarks.compare.setups import ProcessGroup, perdure_server
from perdure_cli.importing.concurrency import each_of, for_each
from perdure_cli.importing.temporal import TemporalSource
from tests.importing import workflows
from tests.support.processes import eventually
from tests.support.temporal_server import TemporalServer
from tests.support.tools import PERDURE

AT_ONCE = 32
PATIENCE = 3600


async def open_runs(client, count):
    """Each has run one activity, and waits for a signal: ten events."""

    def start(number):
        return client.start_workflow("Plain", id=f"run-{number}", task_queue=workflows.QUEUE)

    async def are_waiting():
        await asyncio.sleep(0.5)
        return len(activities.performed) == (await client.count_workflows()).count == count

    activities = workflows.Activities("temporal")
    async with workflows.worker(client, activities):
        await for_each(each_of(range(count)), start, AT_ONCE)
        await eventually(are_waiting, PATIENCE)
        await asyncio.sleep(3)


async def time_the_source(address, namespace, count):
    source = await TemporalSource.connect(address, namespace, None, None, None)
    runs = []

    async def read(info):
        runs.append(run := await source.describe(info.execution.workflow_id, info.execution.run_id))
        assert [event async for event in source.events(run)]

    began = time.monotonic()
    await for_each(source.runs(closed=False), read, AT_ONCE)
    was_read = time.monotonic()
    await for_each(each_of(runs), source.stop, AT_ONCE)
    reading, stopping = was_read - began, time.monotonic() - was_read
    print(f"Temporal alone: reads {count / reading:,.0f} runs a second, terminates {count / stopping:,.0f}, ", end="")
    print(f"does both for {count / (reading + stopping):,.0f}")


def time_import(group, what, count, *arguments):
    before = {role: cpu_seconds(process.pid) for role, process in group.by_role.items()}
    began = time.monotonic()
    child = subprocess.Popen([*PERDURE, "import", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"The import ended with the wait status {status}."
    seconds = time.monotonic() - began
    used = {role: cpu_seconds(process.pid) - before[role] for role, process in group.by_role.items()}
    used["import"] = usage.ru_utime + usage.ru_stime
    print(f"{what}: {count / seconds:,.0f} runs a second, in {usage.ru_maxrss / 1024:.0f} MiB")
    print("  CPU for each run:", ", ".join(f"{role} {cpu / count * 1000:.1f} ms" for role, cpu in used.items()))


async def main(count):
    with ProcessGroup() as group:
        temporal, target = group.add("temporal", TemporalServer(group.folder)), perdure_server(group)
        for name in ("alone", "whole", "staged"):
            await open_runs(await temporal.new_namespace(name), count)
            arguments = ["--from", temporal.address, "--address", target, "--namespace", name, "--yes"]
            if name == "alone":
                await time_the_source(temporal.address, name, count)
            elif name == "whole":
                time_import(group, "One import", count, *arguments)
            else:
                time_import(group, "Staging", count, *arguments, "--stage-only")
                time_import(group, "Moving what is staged", count, *arguments)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 3000))

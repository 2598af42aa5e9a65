"""The work that every engine is given: a workflow of N steps in a row, with a fixed number in flight.

Drivers run in their peers' own environment, so this uses the standard library alone.
"""

import asyncio
import json
import os
import time
import uuid
from collections import Counter
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    steps: int
    in_flight: int


CASES = {"latency": Case(1, 1), "one-step": Case(1, 128), "ten-steps": Case(10, 64)}
WARM_UP_SECONDS = 2


def cpu_seconds(pid):
    """Of a process and all below it."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        below = [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, below))


async def measure(execute, case, seconds, pids):
    """`execute(workflow id, steps)` runs one workflow to its end, and returns how many steps it counted."""
    latencies = []
    cpu = Counter({role: -cpu_seconds(pid) for role, pid in pids.items()})
    began = time.perf_counter()

    async def one_after_another():
        while (sent := time.perf_counter()) - began < seconds:
            counted = await execute(uuid.uuid4().hex, case.steps)
            if counted != case.steps:
                raise AssertionError(f"A workflow of {case.steps} steps returned {counted!r}")
            latencies.append(time.perf_counter() - sent)

    await asyncio.gather(*(one_after_another() for _ in range(case.in_flight)))
    elapsed = time.perf_counter() - began
    cpu.update({role: cpu_seconds(pid) for role, pid in pids.items()})
    latencies.sort()
    return {
        "per_second": len(latencies) / elapsed,
        "p50_ms": 1000 * latencies[len(latencies) // 2],
        "p99_ms": 1000 * latencies[len(latencies) * 99 // 100],
        "cpu_us": {role: round(1e6 * used / len(latencies)) for role, used in cpu.items()},
    }


async def drive(execute):
    """Runs the cases that the BENCHMARK variable names, and prints a line of JSON for each."""
    plan = json.loads(os.environ["BENCHMARK"])
    pids = {**plan["pids"], "load": os.getpid()}
    await measure(execute, Case(1, 8), WARM_UP_SECONDS, {})
    for name in plan["cases"]:
        print(json.dumps({"case": name, **await measure(execute, CASES[name], plan["seconds"], pids)}), flush=True)

"""Times each feature through each interface, small and ten times larger: `python -m benchmarks.wide [FEATURE]...`."""

import asyncio
import subprocess
import sys
import time

import temporalio.client
import temporalio.worker
from temporalio.runtime import Runtime, TelemetryConfig

import perdure
from benchmarks.compare.setups import ProcessGroup, perdure_server, perdure_worker
from benchmarks.wide import interfaces, temporal_workflows
from perdure_cli.long_running import run
from tests.support.tools import PERDURE

# The smaller size of each feature. The last three count events.
SIZES = {
    "signals": 100,
    "queries": 100,
    "updates": 100,
    "timers": 200,
    "children": 200,
    "fan_out": 200,
    "payloads": 2,
    "write_history": 5000,
    "read_history": 5000,
    "cold_replay": 5000,
}


async def milliseconds(work):
    began = time.perf_counter()
    await work
    return 1000 * (time.perf_counter() - began)


async def time_features(address, features):
    # Temporal's SDK would log a warning for every large payload.
    quiet = Runtime(telemetry=TelemetryConfig(logging=None))
    client = await perdure.Client.connect(address)
    temporal_client = await temporalio.client.Client.connect(address, runtime=quiet)
    by_name = {
        "runtime": interfaces.Runtime(client),
        "Temporal's SDK": interfaces.Temporal(temporal_client),
        "definition": interfaces.Definition(client),
        "command line": interfaces.CommandLine(address),
    }
    worker = temporalio.worker.Worker(
        temporal_client,
        task_queue=interfaces.TEMPORAL_QUEUE,
        workflows=temporal_workflows.WORKFLOWS,
        activities=temporal_workflows.ACTIVITIES,
        workflow_runner=temporalio.worker.UnsandboxedWorkflowRunner(),
    )
    async with client, worker:
        for interface in by_name.values():
            await interface.fan_out(2)
        for feature in features:
            for name, interface in by_name.items():
                if measure := getattr(interface, feature, None):
                    size = SIZES[feature]
                    small, large = [await milliseconds(measure(each)) for each in (size, 10 * size)]
                    print(
                        f"{feature:14}{name:15}{size:6}: {small:6.0f} ms; ten times that: {large:6.0f} ms", flush=True
                    )


async def time_commands(address):
    cli = interfaces.CommandLine(address)
    commands = {
        "--help": lambda: asyncio.to_thread(subprocess.run, [*PERDURE, "--help"], capture_output=True, check=True),
        "start --wait": lambda: cli.fan_out(1),
        "list": lambda: cli.run("list"),
    }
    for name, command in commands.items():
        print(f"perdure {name}: {min([await milliseconds(command()) for _ in range(3)]):.0f} ms")


def main(*features):
    with ProcessGroup() as group:
        address, began = perdure_server(group), time.perf_counter()
        perdure_worker(group, address, "benchmarks.wide.workflows", interfaces.QUEUE)
        print(f"perdure worker, until it serves: {1000 * (time.perf_counter() - began):.0f} ms")
        run(time_features(address, features or SIZES))
        if not features:
            run(time_commands(address))


main(*sys.argv[1:])

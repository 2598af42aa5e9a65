"""Times a definition's forEach as its list grows, under the default history limits.

python benchmarks/for_each.py [--etcd URL]
"""

import argparse
import json
import time
import uuid

import uvloop
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

import perdure
from perdure_model.definition import DefinitionSpec, prepare_start
from perdure_protocol import calls
from perdure_server.serve import serve
from perdure_server.settings import Settings

QUEUE = "for-each"


@perdure.activity
async def double(number: int) -> int:
    return 2 * number


async def measure(client: perdure.Client, count: int, parallelism: int) -> None:
    step = {
        "name": "each",
        "forEach": {"items": "${input.items}", "parallelism": parallelism},
        "activity": {"name": "double", "input": "${item.id + input.offset}"},
    }
    spec = DefinitionSpec.model_validate({"taskQueue": QUEUE, "steps": [step], "output": "${steps.each.output}"})
    id = str(uuid.uuid4())
    request = StartWorkflowExecutionRequest(namespace=client.namespace, workflow_id=id, request_id=id)
    data = json.dumps({"offset": 1, "items": [{"id": number} for number in range(count)]})
    request.input.payloads.add(metadata={"encoding": b"json/plain"}, data=data.encode())
    began, cpu_before = time.perf_counter(), time.process_time()
    prepare_start(request, "for-each", spec, {})
    await client.connection.call(calls.START, request)
    result = await client.handle(id).result()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_before
    if result != [2 * (number + 1) for number in range(count)]:
        raise SystemExit("The result is wrong.")
    lengths = await history_lengths(client, id)
    print(f"{count:>6} {parallelism:>11} {seconds:>7.2f} {1000 * cpu / count:>11.2f}  {lengths}", flush=True)


async def history_lengths(client: perdure.Client, id: str, run_id: str = "") -> list[int]:
    events = (await client.handle(id, run_id=run_id).history()).events
    earlier = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return [*(await history_lengths(client, id, earlier) if earlier else ()), len(events)]


async def main(etcd: list[str]) -> None:
    async with (
        serve(Settings(listen="127.0.0.1:0", etcd=tuple(etcd))) as server,
        await perdure.Client.connect(server.address) as client,
        perdure.Worker(client, task_queue=QUEUE, activities=[double]),
    ):
        print(" items parallelism seconds CPU ms/item  events in each run")
        for parallelism in (1, 10):
            for count in (1000, 10_000):
                await measure(client, count, parallelism)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--etcd", action="append", default=[], help="Without it, the store is in memory.")
    uvloop.run(main(parser.parse_args().etcd))

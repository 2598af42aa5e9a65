"""Times a definition's forEach as its list grows, under the default history limits.

python benchmarks/for_each.py [--etcd URL] [CASE...]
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
NUMBER = "item.id + input.offset"


@perdure.activity
async def double(number: int) -> int:
    return 2 * number


def doubling(expression: str) -> dict:
    return {"activity": {"name": "double", "input": f"${{{expression}}}"}}


# Each case has the step for one item, its parallelism, and the factor by which it multiplies the item's number.
CASES = {
    "serial": (doubling(NUMBER), 1, 2),
    "parallel": (doubling(NUMBER), 10, 2),
    "group": (
        {
            "steps": [
                {"name": "a", **doubling(NUMBER)},
                {"name": "b", **doubling("steps.a.output")},
                {"name": "c", **doubling("steps.b.output")},
            ],
            "output": "${steps.c.output}",
        },
        10,
        8,
    ),
    "set": ({"set": f"${{{NUMBER}}}"}, 1, 1),
}


async def measure(client: perdure.Client, case: str, count: int) -> None:
    body, parallelism, factor = CASES[case]
    step = {"name": "each", "forEach": {"items": "${input.items}", "parallelism": parallelism}, **body}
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
    if result != [factor * (number + 1) for number in range(count)]:
        raise SystemExit("The result is wrong.")
    lengths = await history_lengths(client, id)
    print(f"{case:<8} {count:>6} {seconds:>7.2f} {1000 * cpu / count:>11.3f}  {lengths}", flush=True)


async def history_lengths(client: perdure.Client, id: str, run_id: str = "") -> list[int]:
    events = (await client.handle(id, run_id=run_id).history()).events
    earlier = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return [*(await history_lengths(client, id, earlier) if earlier else ()), len(events)]


async def main(etcd: list[str], cases: list[str]) -> None:
    async with (
        serve(Settings(listen="127.0.0.1:0", etcd=tuple(etcd))) as server,
        await perdure.Client.connect(server.address) as client,
        perdure.Worker(client, task_queue=QUEUE, activities=[double]),
    ):
        print("case      items seconds CPU ms/item  events in each run")
        for case in cases:
            for count in (1000, 10_000):
                await measure(client, case, count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--etcd", action="append", default=[], help="Without it, the store is in memory.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Of {', '.join(CASES)}. By default, all.")
    options = parser.parse_args()
    uvloop.run(main(options.etcd, options.cases or list(CASES)))

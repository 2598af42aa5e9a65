"""ADDRESS [definition]: Perdure's client, for the Python workflow or for a definition with the same steps."""

import sys

import perdure
from benchmarks.compare.drivers.perdure_workflows import count_to
from benchmarks.compare.load import CASES, drive
from perdure_cli.long_running import run
from perdure_model.definition import DefinitionSpec
from perdure_protocol.calls.resources import PUBLISH_DEFINITION
from perdure_protocol.proto.resources_pb2 import PublishDefinitionRequest

QUEUE = "benchmark"


async def publish(client, name, spec):
    request = PublishDefinitionRequest(namespace=client.namespace, name=name)
    checked = DefinitionSpec.model_validate(spec)
    request.definition.spec = checked.model_dump_json(by_alias=True, exclude_unset=True).encode()
    await client.connection.endpoint.call(PUBLISH_DEFINITION, request)


async def publish_counting(client, steps):
    outputs = [0, *(f"${{steps.s{number}.output}}" for number in range(steps))]
    listed = [
        {"name": f"s{number}", "activity": {"name": "increment", "input": outputs[number]}} for number in range(steps)
    ]
    await publish(client, f"count-to-{steps}", {"taskQueue": QUEUE, "steps": listed, "output": outputs[-1]})


async def main(address, *definition):
    client = await perdure.Client.connect(address)
    if definition:
        for case in CASES.values():
            await publish_counting(client, case.steps)
        await drive(lambda id, steps: client.execute(f"count-to-{steps}", id=id, task_queue=QUEUE))
    else:
        await drive(lambda id, steps: client.execute(count_to, steps, id=id, task_queue=QUEUE))
    await client.close()


if __name__ == "__main__":
    run(main(*sys.argv[1:]))

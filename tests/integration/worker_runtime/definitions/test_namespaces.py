import asyncio

import perdure
from perdure_protocol.calls.admin import SET_POLICY
from perdure_protocol.proto.policy_pb2 import SetPolicyRequest
from tests.integration.harness import EngineHarness
from tests.integration.worker_runtime.definitions.conftest import QUEUE, Engine, shout

STEPS = """
steps:
- {name: a, activity: {name: add, args: [1, 2], namespace: bank}}
- {name: b, workflow: {name: shout, input: hi, namespace: bank}}
- name: c
  signal: {workflowId: listener, name: news, input: ["${steps.a.output}", "${steps.b.output}"], namespace: bank}
"""


@perdure.workflow
async def listen():
    return await perdure.Signal("news").receive()


async def test_steps_reach_another_namespace_once_it_allows_them(tmp_path):
    async with EngineHarness(tmp_path) as harness:
        engine = Engine(await harness.start(worker=False))
        bank = await harness.namespace("bank", worker=False)
        async with (
            perdure.Worker(engine.client, task_queue=QUEUE),
            perdure.Worker(bank, task_queue=QUEUE, workflows=[shout, listen], activities=engine.activities()),
        ):
            assert (await engine.failure(await engine.start(STEPS))).type == "PermissionDenied"
            policy = {"access": [{"namespaces": ["default"], "names": ["*"]}]}
            await harness.call(SET_POLICY, SetPolicyRequest(namespace="bank", name="open", policy=policy))
            listener = await bank.start(listen, id="listener", task_queue=QUEUE)
            await engine.run(STEPS)
            assert await asyncio.wait_for(listener.result(), 60) == [3, "HI"]

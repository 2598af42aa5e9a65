import asyncio
import collections
from pathlib import Path

import perdure
from perdure.agents import approvals, approve, pending_approvals
from tests.integration.harness import until_events
from tests.support.processes import Process, eventually
from tests.support.tools import PERDURE

AGENT = Path(__file__).with_name("shop_agent.py")


async def test_no_finished_call_is_repeated_after_a_kill(server, stack, tmp_path, monkeypatch):
    monkeypatch.setattr("perdure_controller.queues.sessions.SESSION_GRACE_SECONDS", 1)
    (calls := tmp_path / "calls").touch()

    async def worker(hold_at):
        command = [*PERDURE, "worker", AGENT, "--task-queue", "shop", "--address", server.address]
        environment = {"CALLS": str(calls), "HOLD_AT": hold_at}
        process = Process(command, tmp_path / f"{hold_at}.log", ready="Serving", env=environment)
        stack.push(process)
        return await asyncio.to_thread(process.start)

    def until_called(call):
        return eventually(lambda: call in calls.read_text().splitlines(), what=call)

    # The first worker dies in one tool, after the model and another tool have answered.
    doomed = await worker(hold_at="trace")
    client = perdure.Client(server.frontend)
    handle = await client.start("support", "Where is order 7?", task_queue="shop", task_timeout=60)
    await until_called("trace")
    await until_events(handle, "ACTIVITY_TASK_COMPLETED", 2)
    doomed.kill()

    # The second dies in the middle of the last answer.
    doomed = await worker(hold_at="model 3")
    request = (await anext(handle.stream(approvals))).value
    assert await handle.query(pending_approvals) == [request]
    await handle.update(approve, request.id)
    await until_called("model 3")
    await anext(handle.stream("tokens"))
    doomed.kill()

    await worker(hold_at="nothing")
    assert await handle.result() == "It is refunded"
    made = collections.Counter(calls.read_text().splitlines())
    assert made == {"model 1": 1, "look_up": 1, "trace": 2, "model 2": 1, "refund": 1, "model 3": 2}
    partial, retry, *answer = [entry async for entry in handle.stream("tokens")]
    assert retry.discards(partial)
    assert [item.value for item in answer] == ["It is ", "refunded"]

"""Transitions that are larger than one etcd transaction may be. A second server reads them back from the store."""

import asyncio
import contextlib
import random

import pytest
from temporalio.api.common.v1 import Payloads
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client

from perdure_protocol import calls, limits
from perdure_server.serve import serve
from perdure_server.settings import Settings
from tests.integration.temporal_sdk.user import User, history
from tests.support.etcd import Etcd
from tests.support.temporal_messages import command, payloads, schedule_activity, value_of

HOUR = 3600


@pytest.fixture
def user():
    return User(None)


@pytest.fixture
def new_server(tmp_path, user):
    """Starts a server on the same etcd, and connects the user to it."""

    @contextlib.asynccontextmanager
    async def serving():
        async with serve(Settings(listen="127.0.0.1:0", etcd=(etcd.url,))) as server:
            user.client = await Client.connect(server.address)
            yield server

    with Etcd(tmp_path, fsync=False) as etcd:
        yield serving


def largest(seed):
    return Payloads(payloads=[{"data": random.Random(seed).randbytes(limits.PAYLOAD_BYTES)}])


async def test_payloads_of_two_mebibytes(new_server, user):
    async with new_server():
        id = (await user.started(schedule_activity(input=largest(1), start_to_close_timeout=HOUR))).id
    async with new_server():
        task = await user.take_activity()
        assert task.input == largest(1)
        await user.call("record_activity_task_heartbeat", task_token=task.task_token, details=largest(2))
    async with new_server():
        (pending,) = (await user.client.get_workflow_handle(id).describe()).raw_description.pending_activities
        assert pending.heartbeat_details == largest(2)
        await user.complete_activity(task, result=largest(3))
        await user.finish(await user.take_task(), command("complete_workflow_execution", result=largest(4)))
    async with new_server():
        events = (await user.client.get_workflow_handle(id).fetch_history()).events
    assert events[6].activity_task_completed_event_attributes.result == largest(3)
    assert events[-1].workflow_execution_completed_event_attributes.result == largest(4)


async def test_a_fan_out_to_two_thousand_activities(new_server, user):
    inputs = {str(number): f"{number:01000}" for number in range(2000)}
    received = {}

    # In process, since 4,000 unary calls would take most of the test's time.
    async def work(frontend, count):
        poll = api.PollActivityTaskQueueRequest(namespace="default", task_queue={"name": user.queue})
        for _ in range(count):
            task = await frontend.call(calls.POLL_ACTIVITY_TASK, poll)
            assert task.activity_id not in received
            received[task.activity_id] = value_of(task.input)
            await frontend.call(
                calls.COMPLETE_ACTIVITY, api.RespondActivityTaskCompletedRequest(task_token=task.task_token)
            )

    async with new_server():
        commands = [schedule_activity(id, input=payloads(inputs[id]), start_to_close_timeout=HOUR) for id in inputs]
        id = (await user.started(*commands)).id
    async with new_server() as server:
        await asyncio.gather(*(work(server.frontend, 40) for _ in range(50)))
        assert (await history(user.client.get_workflow_handle(id))).count("ActivityTaskCompleted") == 2000
    assert received == inputs

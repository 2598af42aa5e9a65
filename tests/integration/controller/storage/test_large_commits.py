"""A transition that needs several of etcd's transactions happens whole or not at all, wherever its host dies."""

import asyncio
import random

import pytest
from temporalio.api.command.v1 import Command
from temporalio.api.enums.v1 import CommandType

import perdure
from perdure_cluster.store.etcd import EtcdStore
from perdure_cluster.store.interface import Put
from perdure_protocol import calls, limits
from perdure_protocol.errors import Unavailable
from tests.integration.controller.crashing_server import CrashingServer
from tests.integration.harness import events_of, keys_in
from tests.support.processes import eventually


def scheduling(number, data):
    command = Command(command_type=CommandType.COMMAND_TYPE_SCHEDULE_ACTIVITY_TASK)
    activity = command.schedule_activity_task_command_attributes
    activity.activity_id, activity.activity_type.name, activity.task_queue.name = str(number), "any", "unserved"
    activity.start_to_close_timeout.seconds = 3600
    activity.input.payloads.add(data=data)
    return command


@pytest.mark.parametrize(("count", "size"), [(1, limits.PAYLOAD_BYTES), (2000, 700)], ids=["payload", "fan-out"])
async def test_killed_after_each_write_it_is_all_or_nothing(etcd, tmp_path, count, size):
    store = EtcdStore([etcd.url])
    inputs = [random.Random(number).randbytes(size) for number in range(count)]
    outcomes = []

    with CrashingServer(tmp_path, etcd) as server:
        async with await perdure.Client.connect(server.address) as client:
            while count not in outcomes:
                id = f"killed-after-{len(outcomes) + 1}"
                handle = await client.start("any", id=id, task_queue=id, task_timeout=120)
                poll = calls.POLL_WORKFLOW_TASK.request(namespace="default", task_queue={"name": id})
                task = await client.connection.call(calls.POLL_WORKFLOW_TASK, poll)
                answer = calls.COMPLETE_WORKFLOW_TASK.request(namespace="default", task_token=task.task_token)
                answer.commands.extend(map(scheduling, range(count), inputs))

                server.die_after(len(outcomes) + 1, Put, "/events/")
                with pytest.raises(Unavailable):
                    await client.connection.endpoint.call(calls.COMPLETE_WORKFLOW_TASK, answer)
                assert server.wait() == -9
                await asyncio.to_thread(server.start)

                outcomes.append(len((await handle.describe()).activities))
                if not outcomes[-1]:
                    await eventually(lambda id=id: nothing_staged(store, id))
                    await client.connection.call(calls.COMPLETE_WORKFLOW_TASK, answer)
                scheduled = await events_of(handle, "ACTIVITY_TASK_SCHEDULED")
                assert [
                    each.activity_task_scheduled_event_attributes.input.payloads[0].data for each in scheduled
                ] == inputs
                await eventually(lambda: has_queued(client, count))
                await handle.purge(force=True)
    await store.close()
    assert len(outcomes) >= 3
    assert outcomes == [0] * (len(outcomes) - 1) + [count]


async def has_queued(client, count):
    """The count may be off while a run leaves memory."""
    demand = calls.GET_DEMAND.request(namespace="default", task_queue="unserved")
    return (await client.connection.call(calls.GET_DEMAND, demand)).queued == count


async def nothing_staged(store, id):
    return not (await keys_in(store, id, "/chunks/") or await keys_in(store, "/staged/"))

"""Runs leave memory when they are idle, and come back for whatever happens to them."""

import asyncio

import pytest
from temporalio.client import Client

import perdure
from perdure_controller.queues import eviction
from perdure_protocol import calls
from perdure_protocol.names import JOB_WAIT_ACTIVITY
from perdure_server.serve import serve
from perdure_server.settings import Settings
from tests.integration.temporal_sdk.user import User, history, until_event
from tests.integration.temporal_sdk.workflows import Inbox
from tests.support.processes import eventually
from tests.support.temporal_messages import (
    complete_workflow,
    error,
    names,
    schedule_activity,
    start_child,
    start_timer,
    value_of,
)

HOUR = 3600


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(eviction, "_IDLE_SECONDS", 0.05)


def out_of_memory(server):
    return eventually(lambda: not server.history.runs.cache.cached_runs, what="all runs to leave memory")


async def test_each_timer_brings_its_run_back(user, server, clock):
    await user.started(start_timer("sooner", HOUR), start_timer("later", 2 * HOUR))
    for name in ("sooner", "later"):
        await out_of_memory(server)
        clock.skip(HOUR)
        task = await user.take_task()
        assert task.history.events[-3].timer_fired_event_attributes.timer_id == name
        await user.finish(task)


async def test_a_signal_a_query_and_an_update_each_bring_it_back(user, server):
    async with user.worker(Inbox):
        handle = await user.start(Inbox.run)
        await until_event(handle, "TaskCompleted")
        await out_of_memory(server)
        await handle.signal(Inbox.put, "signal")
        await out_of_memory(server)
        assert await handle.query(Inbox.peek) == ["signal"]
        await out_of_memory(server)
        assert await handle.execute_update(Inbox.add, "stop") == 2
        await out_of_memory(server)
        assert await handle.result() == ["signal", "stop"]


async def test_a_caller_who_waits_for_the_result_does_not_keep_it_in_memory(user, server):
    handle = await user.start()
    task = await user.take_task()
    result = asyncio.ensure_future(handle.result())
    await handle.describe()
    await out_of_memory(server)
    await user.finish(task, complete_workflow("done"))
    assert await result == "done"


async def test_a_task_and_its_buffered_signals_survive_leaving_memory(user, server):
    handle = await user.start()
    task = await user.take_task()
    await handle.signal("buffered")
    await out_of_memory(server)
    await user.finish(task)
    assert (await history(handle)).endswith("TaskCompleted ExecutionSignaled TaskScheduled")


async def test_an_activity_heartbeats_times_out_and_is_retried_from_out_of_memory(user, server, clock):
    await user.started(schedule_activity(start_to_close_timeout=9 * HOUR, heartbeat_timeout=HOUR))
    await out_of_memory(server)
    first = await user.take_activity()
    await out_of_memory(server)
    await user.client.get_async_activity_handle(task_token=first.task_token).heartbeat("halfway")
    await out_of_memory(server)
    clock.skip(HOUR)
    second = await user.take_activity()
    assert (second.attempt, value_of(second.heartbeat_details)) == (2, "halfway")

    await user.call("respond_activity_task_failed", task_token=second.task_token, failure=error(next_retry_delay=HOUR))
    await out_of_memory(server)
    clock.skip(HOUR)
    assert (await user.take_activity()).attempt == 3


async def test_a_wait_for_a_job_is_not_counted_as_running_from_out_of_memory(user, server):
    watch = {"activity_type": {"name": JOB_WAIT_ACTIVITY}, "start_to_close_timeout": HOUR}
    work = schedule_activity("c", start_to_close_timeout=HOUR)
    await user.started(schedule_activity("a", **watch), schedule_activity("b", **watch), work)
    for _ in range(3):
        await user.take_activity()
    await out_of_memory(server)
    async with await perdure.Client.connect(server.address) as client:
        request = calls.GET_DEMAND.request(namespace=user.client.namespace, task_queue=user.queue)
        demand = await client.connection.call(calls.GET_DEMAND, request)
    assert (demand.queued, demand.running, demand.watching) == (0, 1, 2)


async def test_a_childs_close_brings_its_parent_back(user, server):
    nursery = User(user.client)
    parent = await user.started(start_child(task_queue={"name": nursery.queue}))
    await user.finish(await user.take_task())
    await out_of_memory(server)
    await nursery.finish(await nursery.take_task(), complete_workflow())
    task = await user.take_task()
    assert task.workflow_execution.workflow_id == parent.id
    assert names(task.history.events[-3:]) == "ChildWorkflowExecutionCompleted TaskScheduled TaskStarted"


async def test_a_restarted_server_finds_the_backlog_and_the_timers_of_runs_that_it_does_not_load(tmp_path, clock):
    settings = Settings(listen="127.0.0.1:0", data_dir=tmp_path)
    async with serve(settings, clock=clock) as server:
        user = User(await Client.connect(server.address))
        sleeper = await user.started(start_timer(seconds=HOUR))
        waiting = [(await user.start()).id for _ in range(20)]
        await out_of_memory(server)
    async with serve(settings, clock=clock) as server:
        user.client = await Client.connect(server.address)
        described = await user.call("describe_task_queue", task_queue={"name": user.queue}, report_stats=True)
        assert (described.stats.approximate_backlog_count, len(server.history.runs.cache.cached_runs)) == (20, 0)
        tasks = [await user.take_task() for _ in waiting]
        assert [task.workflow_execution.workflow_id for task in tasks] == waiting
        for task in tasks:
            await user.finish(task)
        clock.skip(HOUR)
        assert (await user.take_task()).workflow_execution.workflow_id == sleeper.id

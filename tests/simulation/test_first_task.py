"""A start claims a waiting poll, and Perdure's worker gets that task before the start is durable."""

import asyncio

import pytest
from temporalio.api.workflowservice import v1 as api

import perdure
from perdure_protocol import calls
from perdure_protocol.names import SESSION_PREFIX
from tests.simulation.scripted import kill_and_restart, run_script, serving
from tests.workload.scenarios import QUEUE, ask
from tests.workload.workflows import work

begun = []


@perdure.workflow
async def one_step() -> str:
    begun.append(perdure.workflow_info().run_id)
    return await work()


_with_and_without_cache = serving(one_step)


@pytest.fixture(autouse=True)
def forget():
    begun.clear()


def cut_off_the_store(cluster):
    cluster.network.cuts.append({"host0", str(cluster.store)})


def test_a_one_step_workflow_takes_two_commits():
    async def script(cluster, client):
        handle = await client.start(one_step, task_queue=QUEUE)
        await handle.result()
        await client.execute(one_step, id="counted", task_queue=QUEUE)
        described = await ask(client, calls.DESCRIBE, execution={"workflow_id": "counted"})
        name = ("default", "counted", described.workflow_execution_info.execution.run_id)
        cache = cluster.hosts[0].history.runs.cache
        # A worker with no cache must be sent its second task, which is a commit of its own.
        expected = 2 if len(begun) == 2 else 3
        assert cache.get_cached(*name).run.version == expected

    run_script(script, hosts=1, thresholds={})


def test_a_crash_between_the_delivery_and_the_commit_leaves_no_trace():
    async def script(cluster, client):
        cut_off_the_store(cluster)
        starting = asyncio.create_task(client.start(one_step, id="early", task_queue=QUEUE))
        await asyncio.sleep(0.5)
        (lost,) = begun
        assert not starting.done(), "The start was answered before its commit"
        assert not cluster.journal, "An activity began before its commit"

        kill_and_restart(cluster, cluster.servers[0])
        cluster.network.cuts.clear()
        handle = await starting
        assert [await handle.result()] == cluster.journal
        assert handle.run_id != lost and cluster.journal[0].startswith(handle.run_id)
        with pytest.raises(perdure.NotFound):
            await client.handle("early", run_id=lost).describe()

    run_script(script, hosts=1, thresholds={})


@pytest.mark.parametrize(("worker_key", "is_early"), [(f"{SESSION_PREFIX}1", True), ("temporal", False)])
def test_only_perdures_worker_gets_a_task_before_its_commit(worker_key, is_early):
    async def script(cluster, client):
        await client.execute(one_step, task_queue=QUEUE)
        poll = asyncio.create_task(
            ask(client, calls.POLL_WORKFLOW_TASK, task_queue={"name": "by-hand"}, worker_instance_key=worker_key)
        )
        await asyncio.sleep(0.1)
        cut_off_the_store(cluster)
        starting = asyncio.create_task(client.start("by-hand", id="early", task_queue="by-hand"))
        await asyncio.sleep(0.2)
        assert (poll.done(), starting.done()) == (is_early, False)
        cluster.network.cuts.clear()
        assert (await poll).history == (await (await starting).history())

    run_script(script, hosts=1, thresholds={})


def test_a_start_is_answered_though_its_worker_never_answers():
    async def script(cluster, client):
        request = api.PollWorkflowTaskQueueRequest(
            namespace="default", task_queue={"name": "by-hand"}, worker_instance_key=f"{SESSION_PREFIX}1"
        )
        poll = asyncio.ensure_future(client.connection.call(calls.POLL_WORKFLOW_TASK, request))
        await asyncio.sleep(0.1)
        await asyncio.wait_for(client.start("by-hand", task_queue="by-hand"), 0.1)
        assert (await poll).started_event_id == 3

    run_script(script, hosts=1, thresholds={})

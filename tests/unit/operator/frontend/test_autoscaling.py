import asyncio
import json
import ssl

import aiohttp
import pytest
from kubernetes.client import V1APIResourceList

import perdure
from perdure_operator.certificates.authority import Subject
from perdure_protocol import calls
from perdure_protocol.names import JOB_WAIT_ACTIVITY, RESOURCE_WAIT_ACTIVITY
from tests.support.fake_kubernetes import hello, new_authority, write_certificate
from tests.support.processes import eventually
from tests.support.temporal_messages import schedule_activity
from tests.unit.operator.frontend.conftest import Guarded

API = "/apis/external.metrics.k8s.io/v1beta1"
DEMAND = f"{API}/namespaces/team-a/perdure_demand?labelSelector=taskQueue%3Dq"


@pytest.fixture
async def guarded(tmp_path, stack):
    guarded = Guarded(tmp_path, stack)
    guarded.front_proxy = new_authority()
    guarded.kubernetes.aggregator = {
        "requestheader-client-ca-file": guarded.front_proxy.bundle.decode(),
        "requestheader-allowed-names": json.dumps(["aggregator"]),
    }
    return await guarded.start()


@pytest.fixture
async def get(guarded, tmp_path):
    async def get(path, name="aggregator", authority=guarded.front_proxy, address=guarded.metrics_address, **options):
        """The status and the body; a status of None if the connection is refused."""
        context = ssl.create_default_context(cafile=guarded.ca_file)
        if authority:
            folder = write_certificate(tmp_path / "caller", authority, Subject(name, (name,)))
            context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        try:
            async with aiohttp.ClientSession() as session:
                reply = await session.get(f"https://{address}{path}", ssl=context, **options)
                return reply.status, await reply.json()
        except aiohttp.ClientConnectionError:
            return None, None

    async def answers():
        return (await get(API))[0]

    await eventually(answers)
    return get


async def test_demand_is_queued_and_running_tasks_and_not_sleeping_runs(guarded, get):
    release, running = asyncio.Event(), []

    @perdure.activity
    async def hold() -> None:
        running.append(None)
        await release.wait()

    @perdure.workflow
    async def work_then_sleep() -> None:
        await hold()
        await asyncio.sleep(3600)

    async def demand_is(expected):
        return (await get(DEMAND))[1]["items"][0]["value"] == str(expected)

    assert await demand_is(0)
    client = guarded.client("team-a")
    for _ in range(7):
        await client.start(work_then_sleep, task_queue="q")
    await guarded.client("team-b").start(hello, "Ada", task_queue="q")
    assert await demand_is(7)

    async with perdure.Worker(client, task_queue="q", workflows=[work_then_sleep], activities=[hold], grace=0):
        await eventually(lambda: len(running) == 7)
        assert await demand_is(7)
        release.set()
        await eventually(lambda: demand_is(0))


async def test_waits_for_jobs_count_as_one_task_together(guarded, get):
    client = guarded.client("team-a")
    await client.start("by-hand", task_queue="q")
    poll = {"namespace": "team-a", "task_queue": {"name": "q"}}
    task = await client.connection.call(calls.POLL_WORKFLOW_TASK, calls.POLL_WORKFLOW_TASK.request(**poll))
    types = [JOB_WAIT_ACTIVITY] * 4 + [RESOURCE_WAIT_ACTIVITY, "work", "work"]
    commands = [schedule_activity(str(id), activity_type={"name": name}) for id, name in enumerate(types)]
    done = calls.COMPLETE_WORKFLOW_TASK.request(namespace="team-a", task_token=task.task_token, commands=commands)
    await client.connection.call(calls.COMPLETE_WORKFLOW_TASK, done)
    assert (await get(DEMAND))[1]["items"][0]["value"] == "7"
    for _ in types:
        await client.connection.call(calls.POLL_ACTIVITY_TASK, calls.POLL_ACTIVITY_TASK.request(**poll))
    assert (await get(DEMAND))[1]["items"][0]["value"] == "3"


async def test_only_the_aggregator_is_answered(guarded, get):
    # The client's model has the fields that the API requires.
    [resource] = V1APIResourceList.from_dict((await get(API))[1]).resources
    assert resource.name == "perdure_demand"
    for path in (API, DEMAND):
        assert (await get(path, name="someone-else"))[0] == 403
        for authority in (None, new_authority(), guarded.clients):
            assert (await get(path, authority=authority))[0] is None


@pytest.mark.parametrize(
    ("path", "status"),
    [(DEMAND.partition("?")[0], 400), (DEMAND + ",a%3Db", 400), (DEMAND.replace("demand", "x"), 404)],
)
async def test_a_wrong_question_is_an_error_and_not_a_zero(get, path, status):
    assert (await get(path))[0] == status


async def test_keda_reads_the_demand_with_a_token_for_that_namespace(guarded, get):
    await guarded.client("team-a").start(hello, "Ada", task_queue="q")

    def ask(namespace):
        token = guarded.kubernetes.token(guarded.kubernetes.account(namespace)) if namespace else ""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return get("/demand/team-a/q", authority=None, address=guarded.server.http_address, headers=headers)

    assert await ask("team-a") == (200, {"demand": 1, "queued": 1, "running": 0})
    assert (await ask("team-b"))[0] == 403
    assert (await ask(None))[0] == 401


async def test_the_listener_takes_a_new_certificate_without_a_restart(guarded, get):
    write_certificate(guarded.tls, new_authority())
    assert (await get(API))[0] == 200

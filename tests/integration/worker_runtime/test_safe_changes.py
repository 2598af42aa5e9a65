"""The replay gate, `perdure replay` and deployment versions."""

import asyncio
import sys
import urllib.error
import urllib.request

import pytest
from google.protobuf.json_format import MessageToJson
from temporalio.api.workflowservice import v1 as api

import perdure
from perdure.catalog import Catalog
from perdure.replayer import check_open_runs
from perdure_protocol.endpoint import define
from tests.support.processes import Process, eventually, free_port

go = perdure.Signal[None]("go")

CODE = """
import perdure

@perdure.activity
async def {step}() -> None: ...

@perdure.workflow
async def order() -> str:
    await {step}()
    await perdure.Signal("go").receive()
    return "{step}"
"""


@pytest.fixture
def client(server):
    return perdure.Client(server.frontend)


@pytest.fixture
def build(tmp_path):
    """Writes a version of the code, each in its own directory, and returns its file."""

    def write(step):
        file = tmp_path / step / "orders.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(CODE.format(step=step))
        return file

    return write


def worker(client, file, **options):
    found = perdure.load(file)
    return perdure.Worker(client, task_queue="q", workflows=found.workflows, activities=found.activities, **options)


async def start_waiting(client, id):
    """Returns once the run waits for its signal, and lists show it."""
    handle = await client.start("order", id=id, task_queue="q")

    async def waits():
        stack = await handle.query("__stack_trace")
        return "receive" in stack and await client.count(f"WorkflowId = '{id}'")

    await eventually(waits)
    return handle


@pytest.fixture
async def open_run(client, build):
    async with worker(client, build("reserve")):
        return await start_waiting(client, "open")


async def test_a_new_build_that_diverges_takes_no_tasks_unless_told_to(client, build, open_run):
    await open_run.signal(go)
    with pytest.raises(perdure.ReplayGateClosed, match=r'open: .*has "run the activity reserve".*orders.py:9'):
        await worker(client, build("charge")).__aenter__()
    assert (await open_run.describe()).stalled is None

    async def stall():
        return (await open_run.describe()).stalled

    async with worker(client, build("charge"), replay_gate=False):
        await eventually(stall)
    # `perdure replay` checks a fix against a stalled run, but such a run holds no build back.
    mended = Catalog(perdure.load(build("reserve")).workflows)
    assert [str(verdict) async for verdict in check_open_runs(client, mended, "q")] == ["open: replays"]
    async with worker(client, build("audit")):
        pass


async def test_a_build_that_has_served_the_queue_can_always_come_back(client, build, open_run):
    async with worker(client, build("charge"), replay_gate=False):
        await start_waiting(client, "newer")
    async with worker(client, build("reserve")):
        await open_run.signal(go)
        assert await open_run.result() == "reserve"
    with pytest.raises(perdure.ReplayGateClosed, match="newer"):
        await worker(client, build("reserve"), build_id="renamed").__aenter__()


async def test_runs_of_other_types_and_queues_are_left_out(client, build, open_run):
    @perdure.workflow
    async def refund() -> str:
        return "done"

    async with perdure.Worker(client, task_queue="q", workflows=[refund]):
        assert await client.execute(refund, task_queue="q") == "done"
    async with perdure.Worker(client, task_queue="other", workflows=perdure.load(build("charge")).workflows):
        pass


@pytest.mark.parametrize(("versioning", "finished_by"), [("pinned", "v1"), ("auto_upgrade", "v2")])
async def test_a_run_stays_on_its_version_or_moves_to_the_current_one(server, client, versioning, finished_by):
    def version(build_id):
        @perdure.workflow(name="order", versioning=versioning)
        async def order() -> str:
            if build_id == "v2" and versioning == "pinned":
                await asyncio.sleep(0.001)
            await go.receive()
            return build_id

        return perdure.Worker(client, task_queue="q", workflows=[order], deployment="shop", build_id=build_id)

    async def make_current(build_id):
        call = define(api.SetWorkerDeploymentCurrentVersionRequest, api.SetWorkerDeploymentCurrentVersionResponse)
        request = call.request(namespace="default", deployment_name="shop", build_id=build_id, identity="test")
        try:
            return await server.frontend.call(call, request)
        except perdure.CallError:
            return None

    async with version("v1"):
        await eventually(lambda: make_current("v1"))
        old = await start_waiting(client, "old")
        async with version("v2"):
            await eventually(lambda: make_current("v2"))
            assert await client.execute("order", task_queue="q", signal=(go, None)) == "v2"
            await old.signal(go)
            assert await old.result() == finished_by


async def perdure_command(*arguments):
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "perdure_cli",
        *arguments,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate()
    return process.returncode, output.decode()


async def test_the_replay_command_checks_open_runs_and_exported_histories(server, build, open_run, tmp_path):
    exported, broken = tmp_path / "open.json", tmp_path / "broken.txt"
    exported.write_text(MessageToJson(await open_run.history()))
    broken.write_text("{}")
    same, changed, changed_on_file, refused = await asyncio.gather(
        perdure_command("replay", build("reserve"), "--address", server.address),
        perdure_command("replay", build("charge"), "--address", server.address, "--task-queue", "q"),
        perdure_command("replay", build("charge"), tmp_path),
        perdure_command("replay", build("charge"), broken),
    )
    assert same == (0, "1 replayed, 0 diverged, 0 left out\n")
    for status, output in (changed, changed_on_file):
        assert status == 1
        assert "`await charge()`" in output
        assert output.endswith("0 replayed, 1 diverged, 0 left out\n")
    assert refused[0] == 1
    assert refused[1].startswith(f"Error: {broken}: It is not a whole history")


async def test_a_worker_process_behind_a_closed_gate_is_alive_and_unready(server, build, open_run, tmp_path):
    def probe(port, path):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as response:
                return response.status
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    def probes_of(step, ready):
        port = free_port()
        command = [sys.executable, "-m", "perdure_cli", "worker", build(step), "--task-queue", "q"]
        command += ["--address", server.address, "--health", f"127.0.0.1:{port}"]
        with Process(command, tmp_path / f"{step}.log", ready=ready) as process:
            return probe(port, "/livez"), probe(port, "/readyz"), process.stop()

    assert await asyncio.gather(
        asyncio.to_thread(probes_of, "charge", "takes no tasks"),
        asyncio.to_thread(probes_of, "reserve", "Serving the task queue"),
    ) == [(200, 503, 0), (200, 200, 0)]

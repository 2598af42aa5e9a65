import itertools
import uuid

import pytest
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

import perdure
from perdure.large_values.expiry import SWEEP_SECONDS, sweep_if_due
from perdure_protocol import calls
from perdure_protocol.errors import InvalidArgument, PermissionDenied
from tests.integration.harness import events_of, until, until_counted, until_events
from tests.support.callers import As
from tests.support.processes import eventually

TEXT = "x" * 5000

note = perdure.Signal[str]("note")


@perdure.activity
async def extend(text: str) -> str:
    return text + "a"


@perdure.workflow
async def extending(text: str) -> str:
    return await extend(await extend(text))


@perdure.workflow
async def listener() -> str:
    return await note.receive()


@perdure.workflow
async def handing_on(text: str, how: str) -> None:
    """Gives the value to a run on a queue that has no worker."""
    if how == "child":
        await extending.options(id="heir", task_queue="later", on_parent_close="abandon").start(text)
    elif how == "signal":
        await note.send("heir", text)
    else:
        perdure.continue_as_new(text, workflow=extending, task_queue="later")


@perdure.workflow
async def parent(text: str) -> str:
    return await extending.options(id="child", task_queue="later")(text)


@perdure.workflow
async def endless(text: str) -> None:
    perdure.continue_as_new(await note.receive())


class Site:
    """An engine, and a client with storage."""

    def __init__(self, harness, directory):
        self.harness, self.directory = harness, directory
        self.client = perdure.Client(harness, storage=perdure.Storage(str(directory), threshold=4096))
        self._times = itertools.count(SWEEP_SECONDS, 2 * SWEEP_SECONDS)

    def worker(self, task_queue="q"):
        served = {"workflows": [extending, listener, handing_on, parent, endless], "activities": [extend]}
        return perdure.Worker(self.client, task_queue=task_queue, grace=0, replay_gate=False, **served)

    async def run(self, workflow, *args, id):
        """Returns once the first run has closed."""
        async with self.worker():
            handle = await self.client.start(workflow, *args, id=id, task_queue="q")
            first = self.client.handle(id, run_id=handle.run_id)
            await until(first, lambda now: now.close_time)
        return first

    async def sweep(self, times=2):
        """Returns how many values are left."""
        for _ in range(times):
            await sweep_if_due(self.client.connection.values, self.client.connection, next(self._times))
        return len(list(self.directory.glob("*/values/*")))

    async def listed(self, id):
        """Lists lag by much less than the time between two real sweeps."""
        await until_counted(self.client, f"RunId = '{(await self.client.handle(id).describe()).run_id}'", 1)

    async def result_after_sweeps(self, id, task_queue="later"):
        await self.listed(id)
        await self.sweep()
        async with self.worker(task_queue):
            handle = self.client.handle(id)
            assert not (await until(handle, lambda now: now.close_time or now.stalled)).stalled
            return await handle.result()

    async def assert_nothing_is_left_after(self, *ids):
        for id in ids:
            await self.client.handle(id).purge(force=True)
        assert await self.sweep() == 0
        assert not list(self.directory.glob("*/value-holds/*/*"))


@pytest.fixture
async def site(harness, tmp_path):
    await harness.start(worker=False)
    return Site(harness, tmp_path / "storage")


@pytest.mark.parametrize("where", ["database", "archive"])
async def test_a_finished_run_keeps_its_values_until_it_is_purged(harness, tmp_path, where):
    await harness.start(worker=False, archive=str(tmp_path / "archive"))
    site = Site(harness, tmp_path / "storage")
    handle = await site.run(extending, TEXT, id="w")
    await harness.until_moved("w")
    if where == "archive":
        await until_counted(site.client, "", 1)
        harness.skip(8 * 86_400)
        await until_counted(site.client, "", 0)
    assert await site.sweep(0) == await site.sweep() > 0
    assert await handle.result() == TEXT + "aa"
    perdure.check_replay(await handle.history(), [extending], storage=site.directory)
    await site.assert_nothing_is_left_after("w")


@pytest.mark.parametrize("has_database", [True, False], ids=["database", "no database"])
async def test_an_archived_run_that_no_worker_has_read_keeps_its_input(harness, tmp_path, has_database):
    harness.embedded_database = has_database
    await harness.start(worker=False, archive=str(tmp_path / "archive"))
    site = Site(harness, tmp_path / "storage")
    await (await site.run(handing_on, TEXT, "child", id="w")).purge()
    await site.client.handle("heir").terminate()
    await until_counted(site.client, "ExecutionStatus = 'Terminated'", 1)
    harness.skip(8 * 86_400)
    await until_counted(site.client, "", 0)
    assert await site.sweep() == 1
    await site.client.handle("heir").purge()
    assert not list(tmp_path.glob("archive/*/unread/*"))
    await site.assert_nothing_is_left_after()


async def test_a_worker_from_which_a_policy_hides_runs_leaves_the_sweep_to_others(site):
    await (await site.run(handing_on, TEXT, "child", id="w")).purge()
    await site.listed("heir")
    rules = [{"serviceAccounts": ["default/payroll"], "names": ["extending"]}]
    await site.client.set_access_policy("reserved", {"rules": rules})
    stranger = perdure.Client(As(site.harness, "default", "stranger"), storage=site.directory).connection
    with pytest.raises(PermissionDenied, match="cannot tell which stored values are still needed"):
        await sweep_if_due(stranger.values, stranger, SWEEP_SECONDS)
    assert not list(site.directory.glob("*/value-sweep"))
    assert await site.result_after_sweeps("heir") == TEXT + "aa"


async def test_a_standalone_activity_that_no_worker_has_read_keeps_its_input_when_its_id_is_used_again(site):
    first = await site.client.activities.start(extend, TEXT, id="a", task_queue="later")
    await first.terminate()
    await site.client.activities.start(extend, "small", id="a", task_queue="later")

    async def both_are_listed():
        return await site.client.activities.count() == 2

    await eventually(both_are_listed)
    assert await site.sweep() == 1


async def test_what_a_failed_start_stored_is_deleted_by_the_second_sweep(site):
    await site.client.start(extending, TEXT, id="w", task_queue="q")
    with pytest.raises(perdure.AlreadyStarted):
        await site.client.start(extending, TEXT + "b", id="w", task_queue="q")
    for id in ("", "w" * 2000):
        with pytest.raises(InvalidArgument):
            await site.client.start(extending, TEXT, id=id, task_queue="q")
    assert await site.sweep(1) == 4
    # Another worker comes too soon after.
    await sweep_if_due(site.client.connection.values, site.client.connection, SWEEP_SECONDS + 60)
    assert await site.sweep(0) == 4
    assert await site.sweep(1) == 1
    assert await site.result_after_sweeps("w", "q") == TEXT + "aa"


@pytest.mark.parametrize("how, result", [("child", TEXT + "aa"), ("signal", TEXT)], ids=["child", "signal"])
async def test_a_run_that_no_worker_has_read_keeps_what_another_sent_it(site, how, result):
    if how == "signal":
        await site.client.start(listener, id="heir", task_queue="later")
    await (await site.run(handing_on, TEXT, how, id="w")).purge()
    assert await site.result_after_sweeps("heir") == result
    await site.assert_nothing_is_left_after("heir")


async def test_the_next_run_keeps_its_input(site):
    await (await site.run(handing_on, TEXT, "continue", id="w")).purge()
    assert await site.result_after_sweeps("w") == TEXT + "aa"


async def test_an_endless_chain_keeps_only_what_its_remaining_runs_name(site):
    async with site.worker():
        handle = await site.client.start(endless, TEXT, id="w", task_queue="q")
        for number in range(3):
            run_id = (await handle.describe()).run_id
            await handle.signal(note, f"{TEXT}{number}")
            await until(handle, lambda now, run_id=run_id: now.run_id != run_id)
            await site.client.handle("w", run_id=run_id).purge()
        await handle.query("__stack_trace")
    assert await site.sweep() == 1


async def test_a_parent_keeps_the_result_of_a_child_that_is_gone(site):
    async with site.worker():
        handle = await site.client.start(parent, TEXT, id="parent", task_queue="q")
        await until_events(handle, "CHILD_WORKFLOW_EXECUTION_STARTED")
    async with site.worker("later"):
        await until_events(handle, "CHILD_WORKFLOW_EXECUTION_COMPLETED")
    await site.client.handle("child").purge()
    assert await site.result_after_sweeps("parent", "q") == TEXT + "aa"


@pytest.mark.parametrize("how", ["rerun", "reset"])
async def test_a_rerun_and_a_reset_keep_the_values_of_a_source_that_is_gone(site, how):
    source = await site.run(extending, TEXT, id="w")
    if how == "rerun":
        step = (await events_of(source, "ACTIVITY_TASK_SCHEDULED"))[1]
        # As the operator does it, with no storage.
        id = (await perdure.Client(site.harness).handle("w").rerun("again", at=step.event_id)).id
    else:
        id, task = "w", (await events_of(source, "WORKFLOW_TASK_COMPLETED"))[1]
        request = ResetWorkflowExecutionRequest(
            namespace="default",
            workflow_execution={"workflow_id": id},
            workflow_task_finish_event_id=task.event_id,
            request_id=str(uuid.uuid4()),
        )
        await site.client.connection.call(calls.RESET, request)
    await source.purge()
    assert await site.result_after_sweeps(id, "q") == TEXT + "aa"
    await site.assert_nothing_is_left_after(id)


async def test_a_schedule_keeps_its_input_and_so_does_a_run_that_it_started(site):
    schedules = site.client.schedules
    await schedules.create("s", extending, TEXT + "old", task_queue="later", every=86_400, paused=True)
    await schedules.create("s", extending, TEXT, task_queue="later", every=86_400, paused=True, if_exists="replace")
    assert await site.sweep() == 1
    await schedules.trigger("s")

    async def started():
        return (await schedules.describe("s")).recent_runs

    (run,) = await eventually(started)
    await schedules.delete("s")
    assert await site.result_after_sweeps(run.id) == TEXT + "aa"
    await site.assert_nothing_is_left_after(run.id)


async def test_a_standalone_activity_keeps_its_values_when_its_id_is_used_again(site):
    first = await site.client.activities.start(extend, TEXT, id="a", task_queue="q")
    assert await site.sweep() == 1
    async with site.worker():
        assert await first.result() == TEXT + "a"
        await site.client.activities.execute(extend, "small", id="a", task_queue="q")
    assert await site.sweep() == 2
    await site.assert_nothing_is_left_after("perdure-activity:a")


async def test_a_batch_of_signals_carries_one_value_to_all_its_runs(site):
    await site.client.start(listener, id="w", task_queue="later")
    await site.listed("w")
    await site.client.matching("WorkflowId = 'w'").signal(note, TEXT)
    assert await site.result_after_sweeps("w") == TEXT
    await site.assert_nothing_is_left_after("w")

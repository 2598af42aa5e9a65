import asyncio

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError, TerminatedError

import perdure
from tests.integration.temporal_sdk.user import LONG, cause_of_failure, execution, history, unique, until_event
from tests.integration.temporal_sdk.workflows import Inbox
from tests.support.temporal_messages import continue_as_new, names


async def reset(user, handle, task_number=1, **fields):
    """Resets the handle's first run to just before the end of one of its workflow tasks."""
    first_run = user.client.get_workflow_handle(handle.id, run_id=handle.result_run_id)
    ends = [event.event_id for event in (await first_run.fetch_history()).events if names([event]) == "TaskCompleted"]
    reply = await user.call(
        "reset_workflow_execution",
        workflow_execution=execution(handle) | {"run_id": handle.result_run_id},
        workflow_task_finish_event_id=ends[task_number - 1],
        **{"request_id": unique()} | fields,
    )
    return user.client.get_workflow_handle(handle.id, run_id=reply.run_id)


@workflow.defn
class TwoSteps:
    @workflow.run
    async def run(self):
        return [await workflow.execute_activity("step", name, start_to_close_timeout=LONG) for name in ("one", "two")]


async def test_a_failed_run_is_reset_to_before_its_failure_and_repeats_no_earlier_step(user):
    ran = []

    @activity.defn
    async def step(name: str):
        ran.append(name)
        if ran == ["one", "two"]:
            raise ApplicationError("A bug", non_retryable=True)
        return name

    async with user.worker(TwoSteps, activities=[step]):
        handle = await user.start(TwoSteps.run)
        await cause_of_failure(handle.result())
        assert await (await reset(user, handle, 2)).result() == ["one", "two"]
    assert ran == ["one", "two", "two"]


async def test_a_reset_ends_the_open_run_and_applies_its_signals_and_updates_again(user):
    async with user.worker(Inbox):
        old = await user.start(Inbox.run)
        await until_event(old, "TaskCompleted")
        await old.signal(Inbox.put, "signal")
        await old.execute_update(Inbox.add, "update", id="u")
        new = await reset(user, old)
        assert isinstance(await cause_of_failure(old.result()), TerminatedError)
        assert await new.get_update_handle("u").result() == 2
        await new.signal(Inbox.put, "stop")
        assert await new.result() == ["signal", "update", "stop"]


async def test_a_reset_that_is_sent_again_gives_the_same_run(user):
    handle = await user.started()
    runs = await asyncio.gather(*(reset(user, handle, request_id="once") for _ in range(3)))
    assert len({run.run_id for run in runs}) == 1


async def test_a_reset_of_an_earlier_run_takes_the_signals_of_those_that_it_continued_as(user):
    handle = await user.started(continue_as_new())
    await handle.signal("to the second run")
    await user.finish(await user.take_task(), continue_as_new())
    await user.take_task()
    await handle.signal("to the third, in mid-task")
    assert (await history(await reset(user, handle))).count("Signaled") == 2


@workflow.defn
class Guardian:
    @workflow.run
    async def run(self, child_id: str):
        return await workflow.execute_child_workflow(Inbox.run, id=child_id)


async def test_a_reset_parent_gets_the_result_of_the_child_that_it_had_started(user):
    child = user.client.get_workflow_handle(unique())
    async with user.worker(Guardian, Inbox):
        old = await user.start(Guardian.run, child.id)
        await until_event(old, "TaskCompleted", 2)
        await reset(user, old, 2)
        new = await reset(user, old, 2)
        await child.signal(Inbox.put, "stop")
        assert await new.result() == ["stop"]


@workflow.defn
class Keys:
    @workflow.run
    async def run(self):
        before = str(workflow.uuid4())
        await workflow.sleep(0.001, summary="step")
        return [before, str(workflow.uuid4())]


async def test_a_rerun_draws_new_uuids_after_its_step(server, user):
    async with user.worker(Keys):
        source = await user.start(Keys.run)
        before, after = await source.result()
        rerun = await perdure.Client(server.frontend).handle(source.id).rerun("again", at="step")
        drawn = await rerun.result()
    assert (drawn[0] == before, drawn[1] == after) == (True, False)

"""Starting and ending runs, and the chains that they form."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.common import WorkflowIDConflictPolicy as Conflict
from temporalio.common import WorkflowIDReusePolicy as Reuse
from temporalio.exceptions import (
    ApplicationError,
    CancelledError,
    TerminatedError,
    TimeoutError,
    WorkflowAlreadyStartedError,
)

from tests.integration.temporal_sdk.user import cause_of_failure, history, refused, status, unique, until_event
from tests.integration.temporal_sdk.workflows import QUICK_RETRIES, Inbox
from tests.support.temporal_messages import complete_workflow, continue_as_new, fail_workflow, value_of

DAY = timedelta(days=1)


async def test_a_start_that_is_sent_again_gives_the_same_run_even_after_its_close(user):
    def start():
        return user.call("start_workflow_execution", request_id="once", **fields)

    fields = {"workflow_id": unique(), "workflow_type": {"name": "by-hand"}, "task_queue": {"name": user.queue}}
    replies = await asyncio.gather(start(), start())
    await user.finish(await user.take_task(), complete_workflow())
    assert len({reply.run_id for reply in (*replies, await start())}) == 1


async def test_of_many_starts_with_one_id_one_wins_and_the_rest_are_told_which(user):
    id = unique()
    outcomes = await asyncio.gather(*(user.start(id=id) for _ in range(10)), return_exceptions=True)
    (winner,) = [outcome for outcome in outcomes if not isinstance(outcome, WorkflowAlreadyStartedError)]
    assert {outcome.run_id for outcome in outcomes if outcome is not winner} == {winner.result_run_id}


async def test_the_conflict_policy_governs_an_open_run(user):
    first = await user.start()
    assert (
        await user.start(id=first.id, id_conflict_policy=Conflict.USE_EXISTING)
    ).result_run_id == first.result_run_id
    second = await user.start(id=first.id, id_conflict_policy=Conflict.TERMINATE_EXISTING)
    assert isinstance(await cause_of_failure(first.result()), TerminatedError)
    assert (await second.describe()).run_id == second.result_run_id != first.result_run_id


@pytest.mark.parametrize(
    ("policy", "after_success", "after_failure"),
    [
        (Reuse.ALLOW_DUPLICATE, True, True),
        (Reuse.ALLOW_DUPLICATE_FAILED_ONLY, False, True),
        (Reuse.REJECT_DUPLICATE, False, False),
    ],
)
async def test_the_reuse_policy_governs_a_closed_run(user, policy, after_success, after_failure):
    closed = [await user.started(complete_workflow()), await user.started(fail_workflow())]
    again = await asyncio.gather(
        *(user.start(id=handle.id, id_reuse_policy=policy) for handle in closed), return_exceptions=True
    )
    assert [not isinstance(each, WorkflowAlreadyStartedError) for each in again] == [after_success, after_failure]


async def test_a_cancel_runs_the_workflows_code_and_a_termination_does_not(user):
    async with user.worker(Inbox):
        cancelled = await user.start(Inbox.run)
        await cancelled.cancel()
        assert isinstance(await cause_of_failure(cancelled.result()), CancelledError)
    terminated = await user.start(Inbox.run)
    await terminated.terminate("detail", reason="Enough")
    failure = await cause_of_failure(terminated.result())
    assert (type(failure), failure.message, failure.details) == (TerminatedError, "Enough", ("detail",))

    await terminated.cancel()
    with refused("NOT_FOUND"):
        await terminated.terminate()


async def test_a_handle_follows_its_own_chain_and_no_later_one(user):
    old = await user.started(continue_as_new())
    await old.terminate()
    new = await user.start(id=old.id)
    for act in (old.terminate, old.cancel):
        with refused("NOT_FOUND"):
            await act()
    assert await history(new) == "ExecutionStarted TaskScheduled"


@pytest.mark.parametrize("timeout", ["run_timeout", "execution_timeout"])
async def test_a_run_times_out(user, clock, timeout):
    handle = await user.start(**{timeout: DAY})
    clock.skip(DAY.total_seconds())
    assert isinstance(await cause_of_failure(handle.result()), TimeoutError)


async def test_a_delayed_start_gets_its_first_task_when_the_delay_ends(user, clock):
    handle = await user.start(start_delay=DAY)
    described = await handle.describe()
    assert (described.execution_time - described.start_time, described.history_length) == (DAY, 1)
    clock.skip(DAY.total_seconds())
    assert (await user.take_task()).workflow_execution.workflow_id == handle.id


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, run_ids: list[str]):
        info = workflow.info()
        if len(run_ids) < 3:
            workflow.continue_as_new([*run_ids, info.run_id])
        if info.attempt < 3:
            raise ApplicationError(f"Attempt {info.attempt}")
        return run_ids, info.first_execution_run_id, workflow.memo_value("note"), workflow.get_last_failure().message


async def test_a_result_is_followed_through_continues_and_retries(user):
    async with user.worker(Chain):
        handle = await user.start(Chain.run, [], retry_policy=QUICK_RETRIES, memo={"note": "kept"})
        run_ids, first, note, last_failure = await handle.result()
    assert (len(set(run_ids)), first, note, last_failure) == (3, handle.result_run_id, "kept", "Attempt 2")
    for run_id in run_ids:
        assert await status(user.client.get_workflow_handle(handle.id, run_id=run_id)) == "CONTINUED_AS_NEW"


async def test_a_cron_workflow_runs_at_each_time_with_its_last_result_until_it_is_terminated(user, clock):
    handle = await user.start(cron_schedule="@every 24h")
    last_results = []
    for result in ("first", "second", "third"):
        clock.skip(DAY.total_seconds())
        task = await user.take_task()
        last_results.append(task.history.events[0].workflow_execution_started_event_attributes.last_completion_result)
        await user.finish(task, complete_workflow(result))
    assert [value_of(result) for result in last_results[1:]] == ["first", "second"]
    await handle.terminate()
    assert await status(handle) == "TERMINATED"


async def test_a_paused_run_takes_signals_and_handles_them_when_it_is_resumed(user):
    async with user.worker(Inbox):
        handle = await user.start(Inbox.run)
        await until_event(handle, "TaskCompleted")
        await user.call("pause_workflow_execution", workflow_id=handle.id, request_id=unique())
        await handle.signal(Inbox.put, "stop")
        other = await user.start(Inbox.run, start_signal="put", start_signal_args=["stop"])
        await other.result()
        assert "TaskStarted" not in (await history(handle)).partition("ExecutionPaused")[2]
        await user.call("unpause_workflow_execution", workflow_id=handle.id, request_id=unique())
        assert await handle.result() == ["stop"]

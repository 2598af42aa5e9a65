import asyncio
from datetime import timedelta

import pytest
from temporalio.client import WorkflowQueryFailedError, WorkflowQueryRejectedError
from temporalio.common import QueryRejectCondition

from tests.integration.temporal_sdk.user import history, refused
from tests.integration.temporal_sdk.workflows import Inbox
from tests.support.temporal_messages import error, payloads


@pytest.mark.parametrize("cached", [1000, 0], ids=["sticky", "replayed"])
async def test_a_query_sees_every_signal_that_was_acknowledged_before_it(user, cached):
    async with user.worker(Inbox, max_cached_workflows=cached):
        handle = await user.start(Inbox.run)
        for count in range(1, 11):
            await handle.signal(Inbox.put, "word")
            assert len(await handle.query(Inbox.peek)) == count


async def test_a_query_of_an_idle_run_is_a_task_of_its_own_and_leaves_no_history(user):
    handle = await user.started()
    before = await history(handle)
    answer = asyncio.ensure_future(handle.query("peek"))
    task = await user.take_task()
    assert (task.query.query_type, task.started_event_id, len(task.history.events)) == ("peek", 0, 4)
    await user.call(
        "respond_query_task_completed",
        task_token=task.task_token,
        completed_type="QUERY_RESULT_TYPE_ANSWERED",
        query_result=payloads("seen"),
    )
    assert (await answer, await history(handle)) == ("seen", before)


async def test_a_query_that_a_worker_is_answering_is_not_sent_again_with_the_next_task(user):
    handle = await user.started()
    answer = asyncio.ensure_future(handle.query("peek"))
    await user.take_task()
    await handle.signal("put")
    assert not (await user.take_task()).queries
    answer.cancel()


async def test_many_queries_at_once_are_each_answered(user):
    handle = await user.start(Inbox.run, start_signal="put", start_signal_args=["word"])
    answers = asyncio.gather(*(handle.query(Inbox.peek) for _ in range(30)))
    async with user.worker(Inbox):
        assert await answers == [["word"]] * 30


async def test_a_closed_run_is_queried_unless_the_caller_says_not_to(user):
    async with user.worker(Inbox):
        handle = await user.start(Inbox.run, start_signal="put", start_signal_args=["stop"])
        await handle.result()
        assert await handle.query(Inbox.peek, reject_condition=QueryRejectCondition.NOT_COMPLETED_CLEANLY) == ["stop"]
        with pytest.raises(WorkflowQueryRejectedError):
            await handle.query(Inbox.peek, reject_condition=QueryRejectCondition.NOT_OPEN)


async def test_a_query_that_raises_fails_its_caller_and_not_the_run(user):
    async with user.worker(Inbox):
        handle = await user.start(Inbox.run)
        with pytest.raises(WorkflowQueryFailedError, match="No answer"):
            await handle.query(Inbox.broken)
        assert await handle.query(Inbox.peek) == []


async def test_a_query_waits_out_a_short_start_delay(user):
    async with user.worker(Inbox):
        handle = await user.start(Inbox.run, start_delay=timedelta(seconds=1))
        assert await handle.query(Inbox.peek) == []


async def test_a_query_that_no_code_could_answer_is_refused_at_once(user):
    delayed = await user.start(start_delay=timedelta(days=1))
    with refused("FAILED_PRECONDITION"):
        await delayed.query("peek")
    await delayed.terminate()
    with refused("FAILED_PRECONDITION"):
        await delayed.query("peek")

    stalled = await user.start()
    for _ in range(2):
        await user.call("respond_workflow_task_failed", task_token=(await user.take_task()).task_token, failure=error())
    with refused("FAILED_PRECONDITION", "failed state"):
        await stalled.query("peek")

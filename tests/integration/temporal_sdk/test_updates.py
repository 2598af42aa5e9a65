import asyncio

import pytest
from temporalio.client import WithStartWorkflowOperation, WorkflowUpdateFailedError, WorkflowUpdateStage
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from tests.integration.temporal_sdk.user import execution, history, refused, unique, until_event
from tests.integration.temporal_sdk.workflows import Inbox
from tests.support.processes import eventually
from tests.support.temporal_messages import accept, complete_workflow, continue_as_new, reject, respond

pytestmark = pytest.mark.filterwarnings("ignore::temporalio.workflow.UnfinishedUpdateHandlersWarning")


@pytest.fixture(params=[1000, 0], ids=["sticky", "replayed"])
async def inbox(user, request):
    async with user.worker(Inbox, max_cached_workflows=request.param):
        handle = await user.start(Inbox.run)
        await until_event(handle, "TaskCompleted")
        yield handle


async def failure_of(update):
    with pytest.raises(WorkflowUpdateFailedError) as failure:
        await update
    return failure.value.cause


async def until_admitted(user, handle, id):
    async def known():
        ref = {"workflow_execution": execution(handle), "update_id": id}
        (answer,) = await asyncio.gather(
            user.call("poll_workflow_execution_update", update_ref=ref), return_exceptions=True
        )
        return not isinstance(answer, Exception)

    await eventually(known)


async def test_an_update_returns_its_result_or_its_failure(inbox):
    assert await inbox.execute_update(Inbox.add, "word") == 1
    assert (await failure_of(inbox.execute_update(Inbox.add, "fatal"))).message == "Could not add"
    assert (await history(inbox)).count("UpdateCompleted") == 2


async def test_rejected_updates_leave_no_history_and_the_worker_in_step(inbox):
    before = await history(inbox)
    for _ in range(3):
        assert (await failure_of(inbox.execute_update(Inbox.add, ""))).message == "Empty"
    assert await history(inbox) == before
    assert await inbox.execute_update(Inbox.add, "stop") == 1
    assert "TaskFailed" not in await history(inbox)


async def test_updates_with_one_id_share_one_outcome_even_after_the_close(inbox):
    assert await asyncio.gather(*(inbox.execute_update(Inbox.add, "stop", id="once") for _ in range(5))) == [1] * 5
    assert await inbox.result() == ["stop"]
    assert await inbox.execute_update(Inbox.add, "stop", id="once") == 1
    assert await inbox.get_update_handle("once").result() == 1
    with refused("NOT_FOUND"):
        await inbox.execute_update(Inbox.add, "late")
    with refused("NOT_FOUND"):
        await inbox.get_update_handle("unknown").result()


async def test_updates_signals_and_rejections_at_once_are_each_handled_once(inbox):
    async def send(number):
        await inbox.signal(Inbox.put, f"signal {number}")
        await failure_of(inbox.execute_update(Inbox.add, ""))
        return await inbox.execute_update(Inbox.add, f"update {number}")

    counts = await asyncio.gather(*map(send, range(8)))
    words = await inbox.query(Inbox.peek)
    assert [words[count - 1] for count in counts] == [f"update {number}" for number in range(8)]
    assert len(words) == len(set(words)) == 16


async def test_an_accepted_update_finishes_later_or_is_cut_off_by_the_close(inbox):
    finishes, cut_off = [
        await inbox.start_update(Inbox.await_word, word, wait_for_stage=WorkflowUpdateStage.ACCEPTED)
        for word in ("soon", "never")
    ]
    await inbox.signal(Inbox.put, "soon")
    assert await finishes.result() == 0
    await inbox.signal(Inbox.put, "stop")
    assert (await failure_of(cut_off.result())).type == "AcceptedUpdateCompletedWorkflow"


async def test_a_rejection_tells_the_worker_which_events_to_forget(user):
    handle = await user.started()
    update = asyncio.ensure_future(handle.execute_update("change", id="u"))
    assert (await user.finish(await user.take_task(), messages=[reject("u")])).reset_history_event_id == 3
    assert (await failure_of(update)).message == "Not allowed"


async def test_an_update_that_a_run_continues_past_reaches_the_next(user):
    handle = await user.start()
    task = await user.take_task()
    update = asyncio.ensure_future(user.client.get_workflow_handle(handle.id).execute_update("change", id="u"))
    await until_admitted(user, handle, "u")
    await user.finish(task, continue_as_new())
    await until_admitted(user, handle, "u")
    await user.finish(await user.take_task(), messages=[accept("u"), respond("u", "second run")])
    assert await update == "second run"


def add_with_start(user, workflow_id, word, policy=WorkflowIDConflictPolicy.USE_EXISTING, **options):
    start = WithStartWorkflowOperation(Inbox.run, id=workflow_id, task_queue=user.queue, id_conflict_policy=policy)
    return user.client.execute_update_with_start_workflow(Inbox.add, word, start_workflow_operation=start, **options)


async def test_update_with_start_starts_one_run_for_all_its_callers(user):
    id = unique()
    async with user.worker(Inbox):
        assert sorted(await asyncio.gather(*(add_with_start(user, id, "word") for _ in range(5)))) == [1, 2, 3, 4, 5]
        with pytest.raises(WorkflowAlreadyStartedError):
            await add_with_start(user, id, "word", WorkflowIDConflictPolicy.FAIL)
        assert await add_with_start(user, id, "word", WorkflowIDConflictPolicy.TERMINATE_EXISTING) == 1


async def test_update_with_start_starts_the_run_even_if_the_update_is_rejected(user):
    id = unique()
    async with user.worker(Inbox):
        assert (await failure_of(add_with_start(user, id, ""))).message == "Empty"
        assert await user.client.get_workflow_handle(id).query(Inbox.peek) == []


async def test_update_with_start_starts_a_new_run_if_the_old_one_closes_first(user):
    old = await user.start()
    task = await user.take_task()
    update = asyncio.ensure_future(add_with_start(user, old.id, "word", id="u"))
    await until_admitted(user, old, "u")
    await user.finish(task, complete_workflow())
    async with user.worker(Inbox):
        assert await update == 1

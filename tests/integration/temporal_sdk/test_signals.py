import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ApplicationError
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from perdure_cluster.store.interface import StoreUnavailable
from tests.integration.temporal_sdk.user import execution, history, refused, status, unique
from tests.integration.temporal_sdk.workflows import Inbox
from tests.support.temporal_messages import continue_as_new

DAY = timedelta(days=1)


async def test_signals_arrive_in_order_and_not_after_the_close(user):
    words = [*map(str, range(20)), "stop"]
    async with user.worker(Inbox):
        handle = await user.start(Inbox.run)
        for word in words:
            await handle.signal(Inbox.put, word)
        assert await handle.result() == words
    with refused("NOT_FOUND"):
        await handle.signal(Inbox.put, "late")


async def test_three_signals_in_one_task_are_all_seen_though_the_first_ends_the_run(user):
    handle = await user.start(Inbox.run)
    for word in ("stop", "second", "third"):
        await handle.signal(Inbox.put, word)
    async with user.worker(Inbox):
        assert await handle.result() == ["stop", "second", "third"]
    async with user.worker(Inbox):
        assert await handle.query(Inbox.peek) == ["stop", "second", "third"]
    replayer = Replayer(workflows=[Inbox], workflow_runner=UnsandboxedWorkflowRunner(), debug_mode=True)
    await replayer.replay_workflow(await handle.fetch_history())


async def test_signal_with_start_starts_a_run_only_if_none_is_open(user):
    id = unique()

    def send(word):
        return user.start(Inbox.run, id=id, start_signal="put", start_signal_args=[word])

    first, second = await send("hello"), await send("stop")
    assert first.result_run_id == second.result_run_id
    async with user.worker(Inbox):
        assert await first.result() == ["hello", "stop"]
        assert await (await send("stop")).result() == ["stop"]


async def test_signal_with_start_ends_the_delay_of_a_run_that_exists(user):
    handle = await user.start(start_delay=DAY, start_signal="first")
    await handle.signal("second")
    assert await history(handle) == "ExecutionStarted ExecutionSignaled ExecutionSignaled"
    await user.start(id=handle.id, start_signal="third")
    assert (await history(handle)).endswith("ExecutionSignaled TaskScheduled")


async def test_a_signal_that_is_sent_again_after_a_continue_as_new_or_a_reset_arrives_once(user):
    handle = await user.start()

    def send(request_id):
        target = execution(handle)
        return user.call("signal_workflow_execution", workflow_execution=target, signal_name="s", request_id=request_id)

    await send("before continuing")
    await user.finish(await user.take_task(), continue_as_new())
    await user.finish(await user.take_task())
    await send("before continuing")
    assert "Signaled" not in await history(handle)

    await send("before the reset")
    await user.call(
        "reset_workflow_execution",
        workflow_execution=execution(handle),
        workflow_task_finish_event_id=4,
        request_id=unique(),
    )
    await send("before the reset")
    assert (await history(handle)).count("Signaled") == 1


@workflow.defn
class Restless:
    """Continues as new as soon as it has had a signal."""

    def __init__(self):
        self.fresh = []

    @workflow.run
    async def run(self, seen: list[int], wanted: int) -> list[int]:
        await workflow.wait_condition(lambda: self.fresh)
        if len({*seen, *self.fresh}) < wanted:
            workflow.continue_as_new(args=[seen + self.fresh, wanted])
        return seen + self.fresh

    @workflow.signal
    def put(self, number: int):
        self.fresh.append(number)


async def test_signals_that_race_continue_as_new_and_a_failed_commit_are_each_handled_once(user, server, monkeypatch):
    commit, acknowledged, failed = server.store.commit, [], []

    async def commit_and_lose_one_answer(writes, guards=()):
        revision = await commit(writes, guards)
        if len(acknowledged) > 200 and not failed and any(b"put" in getattr(write, "value", b"") for write in writes):
            failed.append(revision)
            raise StoreUnavailable("The answer was lost.")
        return revision

    async def send(numbers):
        for number in numbers:
            await handle.signal(Restless.put, number)
            acknowledged.append(number)

    monkeypatch.setattr(server.store, "commit", commit_and_lose_one_answer)
    async with user.worker(Restless):
        # The lost commit may hold the start of a task, which then has to time out.
        handle = await user.start(Restless.run, [], 500, task_timeout=timedelta(seconds=2))
        await asyncio.gather(*(send(range(first, 500, 10)) for first in range(10)))
        assert sorted(await handle.result()) == list(range(500))
    assert failed
    first_run = user.client.get_workflow_handle(handle.id, run_id=handle.result_run_id)
    assert await status(first_run) == "CONTINUED_AS_NEW"
    # The first run did not have to wait for the signals to stop.
    assert (await history(first_run)).count("Signaled") < 500


@workflow.defn
class Messenger:
    @workflow.run
    async def run(self, target: str, cancel: bool = False) -> str:
        other = workflow.get_external_workflow_handle(target)
        try:
            await (other.cancel() if cancel else asyncio.gather(*(other.signal("put", w) for w in ("a", "b", "stop"))))
        except ApplicationError:
            return "not found"
        return "sent"


async def test_one_workflow_signals_or_cancels_another(user):
    async with user.worker(Inbox, Messenger):
        signalled, cancelled = await user.start(Inbox.run), await user.start(Inbox.run)
        assert await user.run(Messenger.run, signalled.id) == "sent"
        assert await signalled.result() == ["a", "b", "stop"]
        assert await user.run(Messenger.run, cancelled.id, True) == "sent"
        assert "ExecutionCancelRequested" in await history(cancelled)
        for cancel in (False, True):
            assert await user.run(Messenger.run, unique(), cancel) == "not found"

"""Reading a history: in pages, backwards, and as it grows."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHistoryEventFilterType

from tests.integration.temporal_sdk.user import before_deadline, execution, refused
from tests.support.temporal_messages import complete_workflow, marker, names


@pytest.mark.parametrize("direction", ["", "_reverse"])
async def test_pages_hold_each_event_once_though_the_history_grows(user, direction):
    handle = await user.started(*[marker()] * 21)
    pages, token = [], b""
    while token or not pages:
        page = await user.call(
            f"get_workflow_execution_history{direction}",
            execution=execution(handle),
            maximum_page_size=10,
            next_page_token=token,
        )
        pages.append([event.event_id for event in page.history.events])
        token = page.next_page_token
        await handle.signal("meanwhile")
    assert list(map(len, pages)) == [10, 10, 5]
    assert [id for page in pages for id in page] == sorted(range(1, 26), reverse=bool(direction))


async def test_a_follower_gets_each_event_until_the_close(user):
    handle = await user.start()
    events = handle.fetch_history_events(wait_new_event=True)
    assert names([await anext(events), await anext(events)]) == "ExecutionStarted TaskScheduled"
    third = asyncio.ensure_future(anext(events))
    task = await user.take_task()
    assert names([await third]) == "TaskStarted"
    await user.finish(task, complete_workflow())
    assert names([event async for event in events]) == "TaskCompleted ExecutionCompleted"


async def test_a_wait_for_the_close_that_runs_out_gives_a_token_to_wait_again(user):
    handle = await user.start()

    def wait(**fields):
        closing = {"wait_new_event": True, "history_event_filter_type": "HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT"}
        return user.call("get_workflow_execution_history", execution=execution(handle), **closing, **fields)

    expired = await before_deadline(wait)
    assert not expired.history.events
    await handle.terminate()
    await user.start(id=handle.id)
    last = await wait(next_page_token=expired.next_page_token)
    assert (names(last.history.events), last.next_page_token) == ("ExecutionTerminated", b"")


async def test_asking_a_paused_run_for_its_close_gives_its_last_event(user):
    # `temporal workflow describe` takes a paused run for a closed one, and fails if it gets no event.
    handle = await user.start()
    await user.call("pause_workflow_execution", workflow_id=handle.id, request_id="pause")
    closing = await handle.fetch_history(event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT)
    assert names(closing.events) == "ExecutionPaused"


async def test_a_made_up_page_token_is_refused(user):
    handle = await user.start()
    with refused("INVALID_ARGUMENT"):
        await user.call("get_workflow_execution_history", execution=execution(handle), next_page_token=b"\xff\xff")


@workflow.defn
class Hoarder:
    def __init__(self):
        self.sizes = []

    @workflow.run
    async def run(self) -> list[int]:
        return self.sizes

    @workflow.signal
    def put(self, data: bytes):
        self.sizes.append(len(data))


@pytest.mark.filterwarnings("ignore:.*TMPRL1103")
async def test_a_worker_fetches_the_rest_of_a_history_that_does_not_fit_in_its_task(user):
    sizes = list(range(900_000, 900_006))
    handle = await user.start(Hoarder.run)
    for size in sizes:
        await handle.signal(Hoarder.put, bytes(size))
    async with user.worker(Hoarder):
        assert await handle.result() == sizes

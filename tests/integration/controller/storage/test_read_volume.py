"""Reading a history takes about its own size from the store, however it is stored and however it is paged."""

import asyncio
import random

import pytest
from temporalio.api.enums.v1 import EventType

from perdure_cluster.store.sqlite.database import Database
from perdure_controller.storage.archive import Archive
from perdure_controller.storage.namespace_usage import NamespaceUsage
from perdure_protocol import calls
from perdure_protocol.limits import MIB
from tests.integration import workflows as w
from tests.integration.harness import QUEUE, finished, start, worker_for
from tests.support.processes import eventually

SIGNALS = 48
SIZE = SIGNALS * MIB // 4

pytestmark = pytest.mark.usefixtures("no_database")


class Meter:
    """Counts the bytes of runs that the store and the archive give out."""

    def __init__(self, monkeypatch):
        self.bytes = 0
        read, get = Database.read, Archive.get

        def counted_read(database, ranges):
            pages = read(database, ranges)
            self.bytes += sum(len(item.value) for page in pages for item in page.items if b"/runs/" in item.key)
            return pages

        async def counted_get(archive, name):
            content = await get(archive, name)
            self.bytes += len(content or b"")
            return content

        monkeypatch.setattr(Database, "read", counted_read)
        monkeypatch.setattr(Archive, "get", counted_get)

    async def of(self, work):
        before = self.bytes
        await work
        return self.bytes - before


@pytest.fixture
def meter(monkeypatch):
    # A census reads a whole shard, at a time of its own.
    monkeypatch.setattr(NamespaceUsage, "measure", lambda *_: asyncio.Event().wait())
    return Meter(monkeypatch)


def storage_options(harness, kind):
    (keys := harness.directory / "keys").mkdir(exist_ok=True)
    (keys / "1").write_text("A key that signs only this test's histories.")
    return {"signed": {"signing_keys": keys}, "offloaded": {"archive": str(harness.directory / "archive")}}.get(
        kind, {}
    )


async def until_out_of_memory(harness):
    await eventually(lambda: not harness.server.history.runs.cache.cached_runs)


async def large_run(harness, client, *, in_one_record):
    """Signals that come during a workflow task end in one record. The run then waits for its next task."""
    handle = await start(client, w.sleeper, 0.01, id="large", task_timeout=120)
    if in_one_record:
        poll = calls.POLL_WORKFLOW_TASK.request(namespace="default", task_queue={"name": QUEUE})
        task = await harness.call(calls.POLL_WORKFLOW_TASK, poll)
    for number in range(SIGNALS):
        await handle.signal("ignored", random.Random(number).randbytes(SIZE // SIGNALS))
    if in_one_record:
        failure = calls.FAIL_WORKFLOW_TASK.request(namespace="default", task_token=task.task_token)
        await harness.call(calls.FAIL_WORKFLOW_TASK, failure)
    return handle


async def read_pages(harness, call, id, *, page_size=0, pages=None):
    request = call.request(namespace="default", execution={"workflow_id": id}, maximum_page_size=page_size)
    events = []
    while pages != 0:
        page = await harness.call(call, request)
        events += page.history.events
        if not page.next_page_token:
            break
        request.next_page_token, pages = page.next_page_token, pages and pages - 1
    return events


async def check_both_directions(harness, meter, id, most, **paging):
    found = []

    async def read(call):
        found.append(await read_pages(harness, call, id, **paging))

    for call in (calls.GET_HISTORY, calls.GET_HISTORY_REVERSE):
        await until_out_of_memory(harness)
        assert await meter.of(read(call)) < most
    forward, reverse = found
    assert [event.event_id for event in forward] == list(range(1, len(forward) + 1))
    assert forward == reverse[::-1]
    return forward


@pytest.mark.parametrize(
    ("kind", "in_one_record"), [("plain", True), ("plain", False), ("signed", True), ("offloaded", True)]
)
async def test_a_history_is_read_once_in_either_direction(harness, meter, kind, in_one_record):
    client = await harness.start(worker=False, **storage_options(harness, kind))
    handle = await large_run(harness, client, in_one_record=in_one_record)

    events = await check_both_directions(harness, meter, "large", 1.2 * SIZE)

    assert sum(event.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED for event in events) == SIGNALS
    assert await meter.of(handle.verify()) < 1.2 * SIZE


async def test_a_replay_a_reset_and_a_rerun_read_it_once(harness, meter):
    client = await harness.start(worker=False)
    handle = await large_run(harness, client, in_one_record=True)
    await until_out_of_memory(harness)

    async def replay():
        async with worker_for(client):
            assert await handle.result() == "awake"

    assert await meter.of(replay()) < 1.2 * SIZE
    events = (await handle.history()).events
    timer = next(event.event_id for event in events if event.event_type == EventType.EVENT_TYPE_TIMER_STARTED)
    await until_out_of_memory(harness)
    assert await meter.of(handle.rerun("again", at=timer)) < 2.2 * SIZE
    await until_out_of_memory(harness)
    reset = calls.RESET.request(
        namespace="default", workflow_execution={"workflow_id": "large"}, workflow_task_finish_event_id=timer - 1
    )
    assert await meter.of(harness.call(calls.RESET, reset)) < 2.2 * SIZE


async def test_one_page_of_a_closed_run_costs_one_page(harness, meter):
    handle = await large_run(harness, await harness.start(worker=False), in_one_record=False)
    await handle.terminate()
    for call in (calls.GET_HISTORY, calls.GET_HISTORY_REVERSE):
        await until_out_of_memory(harness)
        assert await meter.of(read_pages(harness, call, "large", pages=1)) < 2.5 * MIB
        await harness.start(worker=False)


async def test_small_pages_of_a_packed_run(harness, meter):
    await finished(await harness.start(), w.steps, 30, id="packed")
    await harness.until_packed("packed")
    (pack,) = (await harness.keys("/packed/", "/events/")).values()

    events = await check_both_directions(harness, meter, "packed", 4 * len(pack), page_size=3)

    assert events[-1].event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED


async def test_an_archived_run_is_fetched_once_for_a_reader_who_pauses(harness, meter, monkeypatch):
    monkeypatch.setattr("perdure_controller.queues.eviction._CLOSED_IDLE_SECONDS", 0.05)
    client = await harness.start(worker=False, **storage_options(harness, "offloaded"))
    await client.set_policy("brief", {"retention": {"any": "1s"}})
    await (await large_run(harness, client, in_one_record=False)).terminate()
    harness.skip(2)
    await harness.until_gone("/large/")
    await until_out_of_memory(harness)
    call = harness.call

    async def after_a_pause(*arguments):
        await asyncio.sleep(0.25)
        return await call(*arguments)

    monkeypatch.setattr(harness, "call", after_a_pause)
    assert await meter.of(read_pages(harness, calls.GET_HISTORY, "large", pages=4)) < 1.2 * SIZE

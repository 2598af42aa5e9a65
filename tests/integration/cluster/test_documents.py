import asyncio

import pytest
from google.protobuf.wrappers_pb2 import Int64Value

from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Change
from tests.support.hosts import Intercepted
from tests.support.processes import eventually


def counters(store):
    return DocumentStore(store, b"/counters/", Int64Value)


def increment(old):
    return Int64Value(value=(old.value if old else 0) + 1)


async def test_racing_updates_are_all_kept(store):
    await asyncio.gather(*(counters(store).update("n", change=increment) for _ in range(12)))
    assert (await counters(store).get("n")).value == 12


async def test_an_update_that_changes_nothing_or_raises_writes_nothing(store):
    documents = counters(store)
    await documents.update("n", change=increment)
    revision = await store.commit([])

    await documents.update("n", change=lambda old: old)
    assert await documents.update("absent", change=lambda old: None) is None
    with pytest.raises(ZeroDivisionError):
        await documents.update("n", change=lambda old: 1 / 0)

    assert await store.commit([]) == revision


async def test_a_change_may_edit_its_argument_even_down_to_an_empty_message(store):
    def clear(old):
        old.Clear()
        return old

    documents = counters(store)
    await documents.update("n", change=increment)
    await documents.update("n", change=clear)
    assert await documents.get("n") == documents.cached("n") == Int64Value()


async def test_names_stay_distinct_whatever_is_in_them(store):
    documents = counters(store)
    names = [("a", "b"), ("a", "b/c"), ("a/b", "c"), ("ab", "c"), ("a%2Fb", "c"), ("名", "\0")]
    for n, name in enumerate(names):
        await documents.update(*name, change=lambda old, n=n: Int64Value(value=n))

    assert [(await documents.get(*name)).value for name in names] == list(range(6))
    assert [each.value for each in await documents.list("a")] == [0, 1]
    assert len(await documents.list()) == 6


async def test_the_cache_follows_other_hosts(store, spawn):
    writer, watcher = counters(store), counters(store)
    await writer.update("early", change=increment)
    seen = []
    watcher.subscribe(lambda: seen.append([each.value for each in watcher.cached_all()]))
    spawn(watcher.run())
    await watcher.synced()

    await writer.update("early", change=increment)
    await eventually(lambda: watcher.cached("early").value == 2)
    await writer.update("early", change=lambda old: None)
    await eventually(lambda: watcher.cached("early") is None)

    assert seen == [[1], [2], []]


async def test_a_slow_watch_cannot_undo_what_this_host_has_seen(store, spawn):
    deliveries = asyncio.Queue()

    async def slow_watch(prefix, after_revision):
        while True:
            yield await deliveries.get()
            deliveries.task_done()

    slow = Intercepted(store)
    slow.watch = slow_watch
    documents = counters(slow)
    spawn(documents.run())
    await documents.synced()

    first = await counters(store).update("n", change=increment)
    creation = Change(b"/counters/n", first.SerializeToString(), await store.commit([]))
    await documents.get("n")
    assert documents.cached("n") == first
    await documents.update("n", change=lambda old: None)
    deliveries.put_nowait([creation])
    await deliveries.join()

    assert documents.cached("n") is None

import asyncio

import pytest

from perdure_cluster.store import reader as reader_module
from perdure_cluster.store.interface import Delete, Put, Range, StoreUnavailable, prefix_range
from perdure_cluster.store.list_watch import list_and_watch
from perdure_cluster.store.reader import BatchedReader
from tests.support.hosts import Intercepted
from tests.support.processes import eventually


async def fill(store, count, value=b""):
    keys = [b"k/%04d" % n for n in range(count)]
    for start in range(0, count, 100):
        await store.commit([Put(key, value or key) for key in keys[start : start + 100]])
    return keys


def after_each_read(store, action):
    async def read(ranges):
        pages = await store.read(ranges)
        await action(pages)
        return pages

    watched = Intercepted(store)
    watched.read = read
    return watched


class Copy:
    def __init__(self):
        self.values = {}
        self.history = []
        self.listings = 0

    def reset(self):
        self.values = {}

    def changed(self, changes):
        self.history += changes
        self.values.update((key, value) for key, value, _ in changes)
        self.values = {key: value for key, value in self.values.items() if value is not None}

    def synced(self, revision):
        self.listings += 1


async def test_concurrent_reads_share_requests_and_each_gets_its_own_answer(store):
    keys = await fill(store, 300)
    requests = asyncio.Queue()
    reader = BatchedReader(after_each_read(store, requests.put))

    answers = await asyncio.gather(*(reader.read(Range(key), Range(b"absent")) for key in keys))

    assert [(found.items[0].value, absent.total) for found, absent in answers] == [(key, 0) for key in keys]
    assert requests.qsize() == 5
    assert [page.items[0].key for page in await reader.read(*map(Range, keys))] == keys


async def test_a_read_never_joins_a_request_that_was_sent_before_it(store):
    answered, deliver = asyncio.Event(), asyncio.Event()

    async def hold(_):
        answered.set()
        await deliver.wait()

    reader = BatchedReader(after_each_read(store, hold))
    early, abandoned = (asyncio.create_task(reader.read(Range(b"k"))) for _ in range(2))
    await answered.wait()
    await store.commit([Put(b"k", b"v")])
    late = asyncio.create_task(reader.read(Range(b"k")))
    await asyncio.sleep(0)
    abandoned.cancel()
    deliver.set()

    assert [page.total for page in await early + await late] == [0, 1]


async def test_a_failed_request_fails_its_callers_and_no_later_one(store):
    failures = [StoreUnavailable("down")]

    async def fail_once(_):
        if failures:
            raise failures.pop()

    reader = BatchedReader(after_each_read(store, fail_once))
    outcomes = await asyncio.gather(reader.read(Range(b"a")), reader.read(Range(b"b")), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [StoreUnavailable] * 2
    assert len(await reader.read(Range(b"a"))) == 1


@pytest.mark.parametrize("count, limit", [(0, 0), (64, 0), (700, 0), (700, 64), (700, 100)])
async def test_a_scan_gives_each_item_once_in_order(store, count, limit):
    keys = await fill(store, count)
    scanned = [item.key async for items in BatchedReader(store).scan(prefix_range(b"k/", limit)) for item in items]
    assert scanned == keys[: limit or None]


async def test_a_scan_of_large_items_takes_few_at_a_time(store, monkeypatch):
    monkeypatch.setattr(reader_module, "_PAGE_BYTES", 10_500)
    await fill(store, 84, bytes(1000))
    assert [len(items) async for items in BatchedReader(store).scan(prefix_range(b"k/"))] == [64, 10, 10]


async def test_writes_between_the_pages_of_a_listing_are_seen_once_and_in_order(store, spawn):
    keys = await fill(store, 100)
    batches = [[Put(keys[0], b"1"), Put(keys[99], b"1"), Delete(keys[1])], [Put(keys[99], b"2"), Delete(keys[98])]]

    async def write(_):
        while batches:
            await store.commit(batches.pop(0))

    copy = Copy()
    spawn(list_and_watch(after_each_read(store, write), b"k/", copy))
    await eventually(lambda: copy.listings)
    await store.commit([Put(b"k/last", b"")])
    await eventually(lambda: b"k/last" in copy.values)

    assert copy.values == {item.key: item.value for item in (await store.read([prefix_range(b"k/")]))[0].items}
    assert [change.value for change in copy.history if change.key == keys[99]] == [b"2"]


async def test_a_watch_handler_sets_the_pace_of_a_listing(store, spawn):
    await fill(store, 100)
    copy, held_at = Copy(), []

    async def pace():
        held_at.append((len(copy.values), copy.listings))

    spawn(list_and_watch(store, b"k/", copy, pace))
    await eventually(lambda: copy.listings)
    assert held_at == [(64, 0), (100, 0)]


async def test_a_watcher_that_is_cut_off_while_etcd_compacts_misses_nothing(etcd, etcd_store, spawn):
    await etcd_store.commit([Put(b"k/deleted", b""), Put(b"k/changed", b"old")])
    reconnect = asyncio.Event()

    async def late_watch(prefix, after_revision):
        await reconnect.wait()
        async for changes in etcd_store.watch(prefix, after_revision):
            yield changes

    cut_off = Intercepted(etcd_store)
    cut_off.watch = late_watch
    copy = Copy()
    spawn(list_and_watch(cut_off, b"k/", copy))
    await eventually(lambda: copy.listings)

    await etcd_store.commit([Delete(b"k/deleted"), Put(b"k/changed", b"new"), Put(b"k/added", b"")])
    etcd.compact(await etcd_store.commit([Put(b"elsewhere", b"")]))
    reconnect.set()

    await eventually(lambda: copy.listings == 2)
    assert copy.values == {b"k/changed": b"new", b"k/added": b""}
    await etcd_store.commit([Delete(b"k/added")])
    await eventually(lambda: copy.values == {b"k/changed": b"new"})

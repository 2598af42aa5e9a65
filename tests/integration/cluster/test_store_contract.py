"""What every store must do alike."""

import asyncio

import pytest

from perdure_cluster.store.format_version import FORMAT_KEY, FORMAT_VERSION, check_format
from perdure_cluster.store.interface import (
    BATCH_BYTES,
    BATCH_OPERATIONS,
    Change,
    Delete,
    Guard,
    GuardFailed,
    Item,
    Put,
    Range,
    StoreUnavailable,
    prefix_range,
)
from perdure_protocol.errors import FailedPrecondition, InvalidArgument
from tests.support.hosts import value_of


async def take(watch, count):
    taken = []
    while len(taken) < count:
        taken += await anext(watch)
    return taken


async def test_a_batch_is_written_at_one_revision_and_read_in_byte_order(store):
    keys = [b"k/\xff", b"k/a\0b", b"k/a", b"k/B"]
    revision = await store.commit([*(Put(key, key[2:]) for key in keys), Put(b"k0", b"")])

    every, first_two, empty, absent = await store.read(
        [prefix_range(b"k/"), prefix_range(b"k/", 2), Range(b"k0"), Range(b"k/")]
    )

    assert every == ([Item(key, key[2:], revision) for key in sorted(keys)], 4, revision)
    assert first_two == (every.items[:2], 4, revision)
    assert empty.items == [Item(b"k0", b"", revision)]
    assert absent == ([], 0, revision)


async def test_deletes_take_one_key_or_a_range(store):
    await store.commit([Put(key, b"") for key in (b"a", b"a\0", b"b", b"c", b"d")])
    await store.commit([Delete(b"a"), Delete(b"b", b"d"), Delete(b"c")])
    (page,) = await store.read([Range(b"a", b"z")])
    assert [item.key for item in page.items] == [b"a\0", b"d"]


async def test_a_failed_guard_writes_nothing(store):
    first = await store.commit([Put(b"guard", b"1")], [Guard(b"guard", 0)])
    second = await store.commit([Put(b"guard", b"2")], [Guard(b"guard", first)])
    for stale in (Guard(b"guard", 0), Guard(b"guard", first), Guard(b"absent", second)):
        with pytest.raises(GuardFailed):
            await store.commit([Put(b"other", b"x"), Delete(b"guard")], [Guard(b"guard", second), stale])
    assert (await value_of(store, b"guard"), await value_of(store, b"other")) == (b"2", None)


async def test_a_batch_that_changes_nothing_only_checks_its_guards(store):
    revision = await store.commit([Put(b"guard", b"")])
    assert await store.commit([], [Guard(b"guard", revision)]) == revision
    assert await store.commit([Delete(b"absent")]) == revision
    with pytest.raises(GuardFailed):
        await store.commit([], [Guard(b"guard", 0)])


async def test_one_of_many_racing_writers_wins(store):
    attempts = [store.commit([Put(b"prize", b"%d" % n)], [Guard(b"prize", 0)]) for n in range(20)]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    (winner,) = [n for n, outcome in enumerate(outcomes) if not isinstance(outcome, GuardFailed)]
    assert await value_of(store, b"prize") == b"%d" % winner


async def test_the_largest_batch_fits_and_large_reads_come_back(store):
    size = BATCH_BYTES // BATCH_OPERATIONS - 5
    for batch in range(4):
        writes = [Put(b"k%d%03d" % (batch, n), bytes(size)) for n in range(BATCH_OPERATIONS)]
        await store.commit(writes, [Guard(write.key, 0) for write in writes])
    (page,) = await store.read([prefix_range(b"k")])
    assert [len(item.value) for item in page.items] == [size] * 4 * BATCH_OPERATIONS


@pytest.mark.parametrize(
    "writes",
    [
        [Put(b"k%d" % n, b"") for n in range(BATCH_OPERATIONS + 1)],
        [Put(b"k", bytes(BATCH_BYTES))],
        [Put(b"k", b"1"), Put(b"k", b"2")],
        [Put(b"k", b""), Delete(b"k")],
        [Delete(b"j", b"l"), Put(b"k", b"")],
    ],
    ids=["too many", "too large", "put twice", "put and deleted", "put in a deleted range"],
)
async def test_a_batch_past_the_limits_is_refused_whole(store, writes):
    with pytest.raises(InvalidArgument):
        await store.commit(writes)
    assert (await store.read([prefix_range(b"k")]))[0].total == 0


async def test_too_many_ranges_are_refused(store):
    assert len(await store.read([Range(b"k")] * BATCH_OPERATIONS)) == BATCH_OPERATIONS
    with pytest.raises(InvalidArgument):
        await store.read([Range(b"k")] * (BATCH_OPERATIONS + 1))


async def test_a_watch_gives_past_and_future_changes_in_order(store):
    start = await store.commit([Put(b"w/old", b"")])
    put = await store.commit([Put(b"w/a", b"1"), Put(b"elsewhere", b"")])
    watch = store.watch(b"w/", start)
    assert await take(watch, 1) == [Change(b"w/a", b"1", put)]

    emptied = await store.commit([Put(b"w/a", b""), Delete(b"w/absent")])
    deleted = await store.commit([Delete(b"w/", b"w0")])

    assert await take(watch, 3) == [(b"w/a", b"", emptied), (b"w/a", None, deleted), (b"w/old", None, deleted)]


async def test_a_watch_keeps_the_order_of_concurrent_commits(store):
    watch = store.watch(b"w/", await store.commit([]))
    taking = asyncio.create_task(take(watch, 50))
    revisions = await asyncio.gather(*(store.commit([Put(b"w/%d" % n, b"")]) for n in range(50)))
    assert [change.revision for change in await taking] == sorted(revisions)


async def test_keys_go_together_with_their_lease(store):
    lease = await store.lease(3)
    await store.commit([Put(key, b"", lease.id) for key in (b"l/a", b"l/b", b"l/kept")])
    watch = store.watch(b"l/", await store.commit([Put(b"l/kept", b"x")]))

    await lease.revoke()
    await lease.expired()
    await lease.revoke()

    first, second = await take(watch, 2)
    assert (first, second) == ((b"l/a", None, first.revision), (b"l/b", None, first.revision))
    with pytest.raises(GuardFailed):
        await store.commit([Put(b"l/kept", b"y"), Put(b"l/a", b"", lease.id)])
    assert await value_of(store, b"l/kept") == b"x"


async def test_closing_ends_watches_and_refuses_calls(store):
    watch = store.watch(b"w/", await store.commit([Put(b"w/a", b"")]) - 1)
    await take(watch, 1)
    waiting = asyncio.create_task(take(watch, 1))
    await asyncio.sleep(0)

    await store.close()

    for call in (waiting, store.commit([Put(b"k", b"")]), store.read([Range(b"k")])):
        with pytest.raises(StoreUnavailable):
            await call


async def test_a_new_store_is_marked_and_a_later_format_is_refused(store):
    await asyncio.gather(check_format(store), check_format(store))
    assert await value_of(store, FORMAT_KEY) == b"%d" % FORMAT_VERSION

    await store.commit([Put(FORMAT_KEY, b"%d" % (FORMAT_VERSION + 1))])
    with pytest.raises(FailedPrecondition, match=f"in format {FORMAT_VERSION + 1}.*Upgrade"):
        await check_format(store)

import asyncio
import contextlib
import sys

import pytest

from perdure_cluster.keys import CLAIMS
from perdure_cluster.store.interface import Delete, GuardFailed, Put, StoreUnavailable, prefix_range
from perdure_protocol.errors import Moved
from perdure_protocol.names import SHARDS
from tests.support.hosts import Host, Intercepted, value_of
from tests.support.processes import Process, eventually
from tests.support.tools import REPOSITORY

EVERY_SHARD = list(range(SHARDS))


async def shared_out(*hosts):
    def agreed():
        views = {tuple(host.membership.members("history")) for host in hosts}
        return [len(view) for view in views] == [len(hosts)]

    await eventually(agreed)
    for host in hosts:
        await host.ownership.settled()
    assert sorted(shard for host in hosts for shard in host.shards) == EVERY_SHARD


async def test_a_join_and_a_hand_over_move_only_that_hosts_shards(store):
    async with Host(store, "a") as a, Host(store, "b") as b:
        await shared_out(a, b)
        before = set(a.shards), set(b.shards)
        a.reports.clear(), b.reports.clear()

        async with Host(store, "c") as c:
            await shared_out(a, b, c)
            assert a.count("gained") == b.count("gained") == 0
            assert a.count("lost") + b.count("lost") == len(c.shards) > SHARDS / 8
            assert [shard for shard in EVERY_SHARD if c.ownership.owns(shard)] == sorted(c.shards)

            await c.ownership.hand_over()
            assert not c.shards
            await shared_out(a, b)
            assert (a.shards, b.shards) == before


async def test_no_shard_leaves_during_a_batch_and_a_release_ends_the_epoch(store):
    async with Host(store, "a") as a, contextlib.AsyncExitStack() as later:
        await a.ownership.settled()
        epoch = a.ownership.epoch
        async with a.ownership.lock:
            b = await later.enter_async_context(Host(store, "b"))
            await eventually(lambda: len(a.membership.hosts) == len(b.membership.hosts) == 2)
            await a.ownership.commit([Put(b"k", b"v")])
            assert (len(a.shards), len(b.shards), a.ownership.epoch) == (SHARDS, 0, epoch)
        await shared_out(a, b)
        assert len({epoch, a.ownership.epoch, b.ownership.epoch}) == 3


async def test_a_host_without_the_role_claims_nothing(store):
    async with Host(store, "front", roles=["frontend"]) as front, Host(store, "a") as a:
        await shared_out(a)
        await front.ownership.settled()
        assert not front.reports
        with pytest.raises(Moved):
            await front.commit()


@pytest.mark.parametrize("bump_is_answered", [True, False])
async def test_a_write_with_an_unknown_outcome_cannot_land_after_it_is_reported(store, bump_is_answered):
    flaky = Intercepted(store)
    delayed = []

    async def lose_answer(send):
        await send()
        delayed.append(send)
        raise StoreUnavailable("no answer")

    async def delay(send):
        delayed.append(send)
        if not bump_is_answered:
            flaky.intercept_next_commit(lose_answer)
        raise StoreUnavailable("no answer")

    async with Host(flaky, "a") as host:
        await host.ownership.settled()
        flaky.intercept_next_commit(delay)
        with pytest.raises(StoreUnavailable):
            await host.commit(Put(b"k", b"late"))

        for send in delayed:
            with pytest.raises(GuardFailed):
                await send()
        await host.commit(Put(b"k", b"next"))
        assert host.count("lost") == 0


async def test_a_write_that_landed_just_before_the_lease_ended_is_not_reported_as_unapplied(store):
    flaky = Intercepted(store)
    async with Host(flaky, "a") as host:

        async def land_then_expire(send):
            await send()
            await host.membership.identity.lease.revoke()
            raise StoreUnavailable("no answer")

        await host.ownership.settled()
        flaky.intercept_next_commit(land_then_expire)
        with pytest.raises(StoreUnavailable):
            await host.commit(Put(b"k", b"v"))
        assert host.count("lost") == SHARDS


async def test_a_cancelled_write_is_fenced_off_before_the_next(store):
    flaky = Intercepted(store)
    sent = asyncio.Queue()

    async def hang(send):
        sent.put_nowait(send)
        await asyncio.Event().wait()

    async with Host(flaky, "a") as host:
        await host.ownership.settled()
        flaky.intercept_next_commit(hang)
        writing = asyncio.create_task(host.commit(Put(b"k", b"late")))
        send = await sent.get()
        writing.cancel()
        await host.commit()
        with pytest.raises(GuardFailed):
            await send()


@pytest.mark.parametrize("writes", [[], [Put(b"k", b"v")]], ids=["check", "write"])
async def test_a_failed_fence_loses_every_shard_and_the_host_joins_again(store, writes):
    async with Host(store, "a") as host:
        await host.ownership.settled()
        first = host.membership.identity.id
        await store.commit([Delete(*prefix_range(b"/perdure/fences/")[:2])])

        with pytest.raises(Moved):
            await host.commit(*writes)

        assert not host.shards
        assert await value_of(store, b"k") is None
        await host.ownership.settled()
        assert len(host.shards) == SHARDS
        assert list(host.membership.hosts) == [host.membership.identity.id] != [first]


async def test_an_idle_host_reports_a_lost_lease(store):
    async with Host(store, "a") as host:
        await host.ownership.settled()
        await host.membership.identity.lease.revoke()
        await eventually(lambda: host.count("lost") == SHARDS and len(host.shards) == SHARDS)


OWNER = """
import asyncio, sys
from perdure_cluster.store.etcd import EtcdStore
from perdure_cluster.store.interface import Put
from perdure_protocol.errors import Moved
from tests.support.hosts import Host

async def main():
    store = EtcdStore([sys.argv[1]])
    async with Host(store, "pod") as host:
        await host.ownership.settled()
        # In the middle of a batch, so that nothing can tell it of the loss before it writes.
        async with host.ownership.lock:
            print("holding", flush=True)
            await anext(store.watch(b"run", 0))
            try:
                await host.ownership.commit([Put(b"run", b"from the old owner")])
            except Moved:
                print("moved, with", len(host.shards), "shards", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


def owner_process(etcd, tmp_path):
    return Process([sys.executable, "-c", OWNER, etcd.url], tmp_path / "owner.log", ready="holding", cwd=REPOSITORY)


async def test_an_owner_that_thaws_after_its_lease_cannot_write(etcd, etcd_store, tmp_path):
    with owner_process(etcd, tmp_path) as owner:
        owner.freeze()
        async with Host(etcd_store, "successor") as successor:
            await shared_out(successor)
            await successor.commit(Put(b"run", b"from the successor"))

            owner.thaw()

            await eventually(lambda: "moved, with 0 shards" in owner.output())
            assert await value_of(etcd_store, b"run") == b"from the successor"
            await eventually(lambda: len(successor.membership.hosts) == 2 and len(successor.shards) < SHARDS)


@pytest.mark.parametrize("claim_lands", [True, False])
async def test_a_takeover_from_a_namesake_finishes_though_etcd_restarts(etcd, etcd_store, tmp_path, claim_lands):
    flaky = Intercepted(etcd_store)
    restarts = []

    async def commit(writes, guards=()):
        if restarts or not (writes and writes[0].key.startswith(CLAIMS)):
            return await etcd_store.commit(writes, guards)
        if claim_lands:
            await etcd_store.commit(writes, guards)
        etcd.kill()
        restarts.append(asyncio.create_task(asyncio.to_thread(etcd.start)))
        raise StoreUnavailable("etcd died before it answered")

    flaky.commit = commit
    owner_process(etcd, tmp_path).start().kill()
    async with Host(flaky, "pod") as host:
        await shared_out(host)
        await restarts[0]
        await host.commit(Put(b"run", b"v"))
        (claims,) = await etcd_store.read([prefix_range(CLAIMS)])
        assert [item.value.decode() for item in claims.items] == [host.membership.identity.id] * SHARDS

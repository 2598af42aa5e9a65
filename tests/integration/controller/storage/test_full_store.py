import asyncio

import pytest
from aetcd import rpc

import perdure
from perdure_cluster.store.etcd import EtcdStore, maintenance
from perdure_cluster.store.etcd.reserve import RESERVE
from perdure_cluster.store.format_version import FORMAT_KEY, FORMAT_VERSION
from perdure_cluster.store.interface import Delete, Put, StoreFull, prefix_end
from perdure_protocol import calls
from perdure_protocol.calls.admin import PURGE
from perdure_protocol.limits import MIB
from tests.integration import workflows as w
from tests.integration.controller import hogs, soak
from tests.integration.harness import finished, start, until_counted, until_events
from tests.support.etcd import Etcd, etcd_cluster
from tests.support.hosts import value_of
from tests.support.processes import eventually

# etcd checks its quota against a file that lags its writes, so a burst can pass it by more than one purge frees.
NO_LAG = "--backend-batch-limit=1"


@pytest.fixture
def etcd(request, tmp_path):
    with Etcd(tmp_path, f"--quota-backend-bytes={24 * MIB}", *getattr(request, "param", ()), fsync=False) as running:
        yield running


async def test_with_a_short_retention_three_times_the_quota_passes_through(etcd, tmp_path):
    assert (await soak.with_short_retention(etcd, tmp_path, quotas=3))["MiB written"] >= 72


async def test_with_a_long_one_starts_are_refused_until_a_purge_and_nothing_is_lost(etcd, tmp_path):
    assert (await soak.with_long_retention(etcd, tmp_path))["refused starts"]


@pytest.mark.parametrize("etcd", [[NO_LAG]], indirect=True)
async def test_a_store_that_has_filled_all_the_same_takes_a_purge_and_recovers(harness, etcd):
    client = await harness.start(etcd=(etcd.url,))
    bystander = await start(client, w.collect, 1)
    large = await finished(client, w.fan_out, bytes(MIB), 1)
    await harness.until_gone("/active/")
    with pytest.raises(StoreFull):
        for number in range(10_000):
            await harness.server.store.commit([Put(b"filler/%d" % number, bytes(MIB // 4))])
    await eventually(lambda: harness.server.space.refusing)

    assert await large.purge() == 1

    await bystander.signal(w.message, "went on")
    assert await bystander.result() == ["went on"]


@pytest.fixture
async def other(etcd):
    """Another program's client of the same etcd."""
    store = EtcdStore([etcd.url])
    yield store
    await store.close()


async def fill(store):
    """Until the alarm stands, with no old revision or free page that would give room back."""
    for turn in range(100):
        with pytest.raises(StoreFull):
            for number in range(10_000):
                await store.commit([Put(b"filler/%d/%d" % (turn, number), bytes(MIB // 4))])
        await maintenance.compact(store, await store.commit([]))
        await store.call("defragment", rpc.DefragmentRequest(), 60)
        if (await store.call("status", rpc.StatusRequest())).dbSize > 24 * MIB - MIB // 2 and await is_alarmed(store):
            return
        await maintenance.clear_space_alarms(store)
    raise AssertionError("etcd did not fill")


async def is_alarmed(store):
    return bool((await store.call("status", rpc.StatusRequest())).errors)


async def populate(harness, client, other):
    """Returns an open run, an open tree, and a run with a record in the archive."""
    plain = await start(client, w.collect, 1, id="plain")
    tree = await start(client, w.supervise, id="tree")
    await until_events(tree, "CHILD_WORKFLOW_EXECUTION_STARTED")
    offloaded = await finished(client, w.fan_out, hogs.noise(200_000), 1, id="offloaded")
    for number in range(16):
        await finished(client, w.fan_out, hogs.noise(25_000, number), 1, id=f"closed-{number}")
    await harness.until_gone("/active/")
    await eventually(lambda: soak.has_reserve(other))
    return plain, tree, offloaded


async def check_purges(harness, client, tree, offloaded):
    assert await tree.purge(force=True, recursive=True) == 2
    assert await offloaded.purge() == 1
    await until_counted(client, "WorkflowId STARTS_WITH 'closed'", 16)
    assert (await client.matching("WorkflowId STARTS_WITH 'closed'").purge(recursive=True)).done == 16
    for id in ("/tree", "/offloaded", "/closed-"):
        assert not await harness.keys(id)
    assert not [path for path in (harness.directory / "archive").rglob("*") if path.is_file()]


async def lose_lease(harness, other):
    identity = harness.server.host.membership.identity
    await other.call("revoke", rpc.LeaseRevokeRequest(ID=identity.lease.id))
    await identity.ended.wait()


@pytest.mark.parametrize("etcd", [[NO_LAG]], indirect=True)
@pytest.mark.parametrize("mishap", ["restart", "lost lease"])
async def test_filled_by_other_keys_it_takes_a_host_a_termination_a_policy_and_every_purge(
    harness, etcd, other, mishap
):
    settings = {"etcd": (etcd.url,), "archive": str(harness.directory / "archive")}
    client = await harness.start(**settings)
    plain, tree, offloaded = await populate(harness, client, other)
    bystander = await start(client, w.sleeper, 3600)
    await until_events(bystander, "TIMER_STARTED")
    await harness.until_gone("/active/")
    if mishap == "restart":
        await harness.stop()
    await fill(other)
    assert await is_alarmed(other)

    await (harness.start(**settings) if mishap == "restart" else lose_lease(harness, other))

    await plain.terminate()
    assert (await plain.describe()).status == "terminated"
    await client.set_policy("brief", {"retention": {"failed": "1h"}})
    harness.skip(3600)
    assert "every workflow is held back" in (await bystander.describe()).held
    await check_purges(harness, client, tree, offloaded)

    await other.commit([Delete(b"filler/", prefix_end(b"filler/"))])
    assert await bystander.result() == "awake"


@pytest.mark.parametrize("etcd", [[NO_LAG]], indirect=True)
@pytest.mark.parametrize("mishap", ["upgrade", "lost lease"])
async def test_with_no_reserve_it_serves_reads_and_purges_until_they_have_made_room(
    harness, etcd, other, mishap, monkeypatch
):
    settings = {"etcd": (etcd.url,), "archive": str(harness.directory / "archive")}
    client = await harness.start(**settings)
    plain, tree, offloaded = await populate(harness, client, other)
    monkeypatch.setattr("perdure_cluster.store.etcd.reserve.Reserve.refill", lambda *_: asyncio.sleep(0))
    await other.commit([Delete(RESERVE, prefix_end(RESERVE))])
    if mishap == "upgrade":
        await harness.stop()
        await other.commit([Put(FORMAT_KEY, b"1")])
    await fill(other)

    await (harness.start(**settings) if mishap == "upgrade" else lose_lease(harness, other))

    assert (await plain.describe()).status == "running"
    request = calls.TERMINATE.request(namespace="default", workflow_execution={"workflow_id": "plain"})
    with pytest.raises(perdure.Unavailable, match="takes nothing but purges"):
        await harness.call(calls.TERMINATE, request)
    with pytest.raises(perdure.Unavailable, match="takes nothing but purges"):
        await harness.call(PURGE, PURGE.request(namespace="default", workflow_id="tree.child", force=True))
    assert await is_alarmed(other)
    await check_purges(harness, client, tree, offloaded)

    await plain.terminate()
    await client.set_policy("brief", {"retention": {"failed": "1h"}})
    assert await value_of(other, FORMAT_KEY) == b"%d" % FORMAT_VERSION
    assert await harness.keys("/hosts/")


async def test_three_full_members_take_a_host_and_a_termination(harness, tmp_path, monkeypatch, stack):
    monkeypatch.setenv("ETCD_QUOTA_BACKEND_BYTES", str(24 * MIB))
    monkeypatch.setenv("ETCD_BACKEND_BATCH_LIMIT", "1")
    urls = tuple(member.url for member in stack.enter_context(etcd_cluster(tmp_path)))
    other = EtcdStore(urls)
    stack.push_async_callback(other.close)
    handle = await start(await harness.start(etcd=urls), w.collect, 1)
    await eventually(lambda: soak.has_reserve(other))
    await harness.stop()
    await fill(other)

    await harness.start(etcd=urls)
    await handle.terminate()

    assert not await is_alarmed(other)
    assert await handle.purge() == 1
    await harness.stop()

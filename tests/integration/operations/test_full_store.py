import pytest

from perdure_cluster.store import Put, StoreFull
from perdure_protocol.limits import MIB
from tests.integration.operations import soak
from tests.integration.operations import workflows as w
from tests.integration.operations.site import finished, start
from tests.support.etcd import Etcd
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
async def test_a_store_that_has_filled_all_the_same_takes_a_purge_and_recovers(site, etcd):
    client = await site.start(etcd=(etcd.url,))
    bystander = await start(client, w.collect, 1)
    large = await finished(client, w.fan_out, bytes(MIB), 1)
    await site.until_gone("/active/")
    with pytest.raises(StoreFull):
        for number in range(10_000):
            await site.server.store.commit([Put(b"filler/%d" % number, bytes(MIB // 4))])
    await eventually(lambda: site.server.space.refusing)

    assert await large.purge() == 1

    await bystander.signal(w.message, "went on")
    assert await bystander.result() == ["went on"]

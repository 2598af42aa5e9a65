from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure_cluster.store.etcd import EtcdStore
from perdure_cluster.store.interface import Delete
from perdure_cluster.store.sqlite import SqliteStore
from perdure_protocol.util.background import Background
from tests.support.etcd import Etcd


@pytest.fixture(scope="module")
def shared_etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture(params=["etcd", "sqlite", "memory"])
async def store(request, tmp_path):
    """Each kind of store, empty."""
    with ThreadPoolExecutor(2) as executor:
        if request.param == "etcd":
            store = EtcdStore([request.getfixturevalue("shared_etcd").url])
            await store.commit([Delete(b"\0", b"\xff")])
        elif request.param == "sqlite":
            store = SqliteStore(tmp_path / "perdure.db", executor)
        else:
            store = SqliteStore(None, None)
        yield store
        await store.close()


@pytest.fixture
def etcd(tmp_path):
    """A server of the test's own, which it may kill."""
    with Etcd(tmp_path) as etcd:
        yield etcd


@pytest.fixture
async def etcd_store(etcd):
    store = EtcdStore([etcd.url])
    yield store
    await store.close()


@pytest.fixture
async def spawn():
    background = Background()
    yield background.spawn
    await background.close()

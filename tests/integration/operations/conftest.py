import pytest

from tests.integration.operations.site import Site
from tests.support.etcd import Etcd


@pytest.fixture
async def site(tmp_path):
    """Not yet started, so that a test can choose its settings."""
    async with Site(tmp_path) as made:
        yield made


@pytest.fixture
async def client(site):
    return await site.start()


@pytest.fixture
def etcd(tmp_path):
    """With default limits."""
    with Etcd(tmp_path, fsync=False) as running:
        yield running


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr("perdure_controller.queues.retention._SHORTEST_PAUSE", 0.05)
    monkeypatch.setattr("perdure_controller.queues.places.SWEEP_SECONDS", 0.2)
    monkeypatch.setattr("perdure_controller.queues.housekeeping._IDLE_SECONDS", 0.5)

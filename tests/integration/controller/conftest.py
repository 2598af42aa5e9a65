import pytest

from tests.support.etcd import Etcd


@pytest.fixture
def etcd(tmp_path):
    """With default limits."""
    with Etcd(tmp_path, fsync=False) as running:
        yield running


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr("perdure_controller.queues.retention._MIN_PAUSE", 0.05)
    monkeypatch.setattr("perdure_controller.queues.expiry._PAUSE_SECONDS", 0.05)
    monkeypatch.setattr("perdure_controller.queues.permits.SWEEP_SECONDS", 0.2)
    monkeypatch.setattr("perdure_controller.queues.eviction._IDLE_SECONDS", 0.5)

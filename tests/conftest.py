import signal
from contextlib import AsyncExitStack

import pytest

from perdure_server.serve import serve
from perdure_server.settings import Settings

# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.addinivalue_line("markers", "etcd: a test in tests/unit that starts etcd, which `make quick` leaves out")


@pytest.fixture
async def server():
    """All roles in this process, on a store in memory."""
    async with serve(Settings(listen="127.0.0.1:0")) as running:
        yield running


@pytest.fixture
async def stack():
    async with AsyncExitStack() as cleanup:
        yield cleanup

import pytest
from temporalio.client import Client

from perdure.testing.time_skipping import SkippingClock
from perdure_protocol.util.units import SECOND
from perdure_server.serve import serve
from perdure_server.settings import Settings
from tests.integration.temporal_sdk.user import User


class Clock(SkippingClock):
    def skip(self, seconds):
        self.skip_to(self.now() + round(seconds * SECOND))


@pytest.fixture
def clock():
    """The server's clock."""
    return Clock()


@pytest.fixture
async def server(clock):
    async with serve(Settings(listen="127.0.0.1:0"), clock=clock) as running:
        yield running


@pytest.fixture
async def user(server):
    return User(await Client.connect(server.address))

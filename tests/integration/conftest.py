import pytest

from tests.integration.harness import EngineHarness


@pytest.fixture
async def harness(tmp_path):
    """Not yet started, so that a test can choose its settings."""
    async with EngineHarness(tmp_path) as made:
        yield made


@pytest.fixture
def no_database(harness):
    """For tests of how the store itself keeps finished runs. It must come before `client`."""
    harness.embedded_database = False


@pytest.fixture
async def client(harness):
    return await harness.start()

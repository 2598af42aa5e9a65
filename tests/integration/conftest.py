import pytest

from tests.integration.harness import EngineHarness


@pytest.fixture
async def harness(tmp_path):
    """Not yet started, so that a test can choose its settings."""
    async with EngineHarness(tmp_path) as made:
        yield made


@pytest.fixture
async def client(harness):
    return await harness.start()

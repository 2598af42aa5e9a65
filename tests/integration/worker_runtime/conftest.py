import pytest

from perdure.testing import Environment


@pytest.fixture(params=["cached", "replaying"])
async def env(request):
    """Each test runs twice: with runs kept in memory, and with a replay at every step."""
    async with Environment(replay_every_step=request.param == "replaying") as environment:
        yield environment

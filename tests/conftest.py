import pytest

from perdure_server.serve import serve
from perdure_server.settings import Settings


@pytest.fixture
async def server():
    """All roles in this process, on a store in memory."""
    async with serve(Settings(listen="127.0.0.1:0")) as running:
        yield running

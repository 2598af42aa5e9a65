import functools

import pytest

from tests.support.postgres import Postgres


@pytest.fixture(params=["sqlite", "postgres"])
async def restart(request, harness):
    """Starts the harness, or starts it again, with one database of each kind in turn. Returns a client."""
    if request.param == "sqlite":
        return harness.start
    return functools.partial(harness.start, database=await request.getfixturevalue("postgres").new_database())


@pytest.fixture
def own_postgres(tmp_path):
    """A server that the test may stop."""
    with Postgres(tmp_path, fsync=False) as running:
        yield running

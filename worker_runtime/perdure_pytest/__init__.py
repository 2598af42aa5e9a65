"""The pytest plugin: the `perdure_env` fixture, for tests that pytest-asyncio or anyio runs.

pytest imports this in every run. It is outside the `perdure` package so that only tests with the fixture load the SDK.
"""

import importlib.util
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from perdure.testing import Environment

# In its strict mode, pytest-asyncio runs only the fixtures that it made.
fixture = pytest.fixture
if importlib.util.find_spec("pytest_asyncio"):
    fixture = importlib.import_module("pytest_asyncio").fixture


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--replay-every-step", action="store_true", help="Perdure: replay a run's whole history at each of its steps."
    )


@fixture
async def perdure_env(request: pytest.FixtureRequest) -> AsyncIterator["Environment"]:
    """An engine in this process, on which time is skipped."""
    from perdure.testing import Environment

    async with Environment(replay_every_step=request.config.getoption("--replay-every-step")) as environment:
        yield environment

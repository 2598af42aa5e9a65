"""A pytest plugin that runs inside the SDK's own test suite. It adds no assertion and removes none."""

from pathlib import Path

import pytest
from temporalio.testing import WorkflowEnvironment

# These skip themselves on an external server, whose registry of search attributes might lag. Perdure's does not.
_SEARCH_ATTRIBUTE_CASES = {
    "test_search_attribute_codec",
    "test_workflow_no_initial_search_attributes",
    "test_workflow_search_attributes",
}
_NOT_PASSED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--cases", type=Path, help="A file of the node ids to run, one a line.")
    parser.addoption("--passed", type=Path, help="The node id of each case that passes is appended to this file.")


def pytest_configure():
    async def refuse(*args, **options):
        raise RuntimeError("This case would download a server, and not test Perdure.")

    WorkflowEnvironment.start_local = WorkflowEnvironment.start_time_skipping = staticmethod(refuse)


def pytest_collection_modifyitems(config, items):
    wanted = set(config.option.cases.read_text().splitlines())
    items[:] = [item for item in items if item.nodeid in wanted]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    if item.name in _SEARCH_ATTRIBUTE_CASES:
        item.funcargs["env_type"] = "local"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not report.passed:
        item.stash[_NOT_PASSED] = True
    if report.when == "teardown" and _NOT_PASSED not in item.stash:
        with item.config.option.passed.open("a") as passed:
            passed.write(item.nodeid + "\n")
    return report

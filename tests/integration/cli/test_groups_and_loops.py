"""What `describe`, `history` and `rerun` make of a definition's groups and loops."""

import asyncio
import re

import pytest
import yaml

import perdure
from perdure_model.definition import DefinitionSpec, prepare_start
from perdure_protocol import calls
from tests.integration import sample_app
from tests.integration.cli.test_commands import address, cli  # noqa: F401 (fixtures)

DEFINITION = """
steps:
- name: regions
  forEach: {items: [north, south], parallelism: 1}
  steps:
  - {name: ship, activity: {name: ship, input: "${item}"}}
  - {name: check, activity: {name: ship, input: "${item}-${iteration}"}, repeat: {until: "${iteration == 1}"}}
"""


@pytest.fixture(scope="module", autouse=True)
def finished_run(address):  # noqa: F811
    async def run():
        request = calls.START.request(namespace="default", workflow_id="nested", request_id="nested")
        request.task_queue.name = sample_app.QUEUE
        prepare_start(request, "nested", DefinitionSpec.model_validate(yaml.safe_load(DEFINITION)), {})
        async with await perdure.Client.connect(address) as client:
            await client.connection.call(calls.START, request)
            await client.handle("nested").result()

    asyncio.run(run())


def inputs_by_path(cli, id):  # noqa: F811
    return {path: input for input, path in re.findall(r'ship\("(.*)"\) \[(\S+)\]', cli("history", id).stdout)}


def test_describe_lists_each_step_of_a_group_once_with_its_counts(cli):  # noqa: F811
    rows = cli("describe", "nested").stdout.partition("MESSAGE\n")[2].splitlines()
    assert [row.split() for row in rows] == [
        ["regions", "Succeeded", "2/2"],
        ["regions/ship", "Succeeded", "x2"],
        ["regions/check", "Succeeded", "#1", "x2"],
    ]


def test_history_names_each_item_and_iteration_by_its_path(cli):  # noqa: F811
    assert list(inputs_by_path(cli, "nested").items()) == [
        ("regions[0]/ship", "north"),
        ("regions[0]/check#0", "north-0"),
        ("regions[0]/check#1", "north-1"),
        ("regions[1]/ship", "south"),
        ("regions[1]/check#0", "south-0"),
        ("regions[1]/check#1", "south-1"),
    ]


def test_a_rerun_begins_at_one_iteration_of_one_item(cli):  # noqa: F811
    cli("rerun", "nested", "--id", "mended", "--from-step", "regions[0]/check#1", "--input", '"other"', "--wait")
    assert inputs_by_path(cli, "mended") == inputs_by_path(cli, "nested") | {"regions[0]/check#1": "other"}

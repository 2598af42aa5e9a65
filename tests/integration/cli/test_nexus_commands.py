"""`perdure endpoints`, and how the command line and the page show a Nexus operation."""

import asyncio
import json

import aiohttp
import pytest
from click.testing import CliRunner
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client

from perdure_cli import session
from perdure_cli.main import main
from perdure_protocol import links
from perdure_server.serve import serve
from perdure_server.settings import Settings
from tests.integration.temporal_sdk.user import User
from tests.support.temporal_messages import call_operation, payload


@pytest.fixture
async def server():
    async with serve(Settings(listen="127.0.0.1:0", http="127.0.0.1:0")) as running:
        yield running


@pytest.fixture
def cli(server, monkeypatch):
    monkeypatch.setenv("PERDURE_ADDRESS", server.address)
    monkeypatch.setattr(session, "run", asyncio.run)

    async def invoke(*arguments, succeeds=True):
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)
        assert (result.exit_code == 0) == succeeds, result.output
        return result.output

    return invoke


async def test_an_endpoint_is_created_changed_and_deleted(cli):
    await cli("endpoints", "create", "bank", "--target-task-queue", "old", "--description", "Pays\nand lends")
    await cli("endpoints", "update", "bank", "--target-task-queue", "accounts")
    expected = {"name": "bank", "namespace": "default", "taskQueue": "accounts", "description": "Pays\nand lends"}
    assert json.loads(await cli("endpoints", "describe", "bank", "-o", "json")) == [expected]
    assert (await cli("endpoints", "list")).splitlines()[1].split() == ["bank", "default", "accounts", "Pays"]
    assert "not found" in await cli("endpoints", "delete", "", succeeds=False)
    await cli("endpoints", "delete", "bank")
    assert json.loads(await cli("endpoints", "list", "-o", "json")) == []


async def test_operations_are_shown_while_they_wait_and_once_they_end(server, cli):
    user = User(await Client.connect(server.address))
    await cli("endpoints", "create", "bank", "--target-task-queue", "accounts")
    await user.started(*(call_operation(operation=name, input=payload(5)) for name in ("debit", "lend")), id="order")
    assert "Waiting for a worker behind the endpoint bank" in await cli("describe", "order")

    backing = links.event_link("default", "loan-7", "first", EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED, 1)
    answers = {
        "debit": {"sync_success": {"payload": payload("paid")}},
        "lend": {"async_success": {"operation_token": "loan-7", "links": [links.to_url(backing)]}},
    }
    for _ in answers:
        task = await user.call("poll_nexus_task_queue", task_queue={"name": "accounts"})
        response = {"start_operation": answers[task.request.start_operation.operation]}
        await user.call("respond_nexus_task_completed", task_token=task.task_token, response=response)
    await user.finish(await user.take_task())

    described = json.loads(await cli("describe", "order", "-o", "json"))
    assert described["reason"] == "WaitingForNexus"
    assert [(each["name"], each["state"]) for each in described["nexusOperations"]] == [("Accounts/lend", "Running")]
    debit, lend = (await cli("history", "order")).splitlines()[1:3]
    assert "nexus Accounts/debit(5) [bank]  Completed" in debit
    assert debit.endswith('→ "paid"')
    assert "nexus Accounts/lend(5) [loan-7]  Running" in lend
    async with (
        aiohttp.ClientSession() as http,
        http.get(f"http://{server.http_address}/run?ns=default&id=order") as page,
    ):
        assert "Open loan-7" in await page.text()

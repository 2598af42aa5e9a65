import json
import sys
import urllib.request
from asyncio import to_thread
from datetime import timedelta
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import perdure
from tests.support.processes import Process, free_port

EXAMPLES = Path(__file__).parents[3] / "examples"
ORDER = {"id": "7", "total": "19.90", "address": "1 Main Street"}


async def serve_example(env, name):
    found = perdure.load(EXAMPLES / name / "workflows.py")
    await env.serve(*found.workflows, *found.activities)


async def activities_of(handle):
    scheduled = (event.activity_task_scheduled_event_attributes for event in (await handle.history()).events)
    return [each.activity_type.name for each in scheduled if each.activity_id]


async def test_hello_with_the_plugins_fixture(perdure_env):
    await serve_example(perdure_env, "hello")
    assert await perdure_env.execute("hello", "Ada") == "Hello, Ada"


async def test_the_saga_ships_or_undoes_everything(env):
    await serve_example(env, "saga")
    shipped, failed = await env.start("place_order", ORDER), await env.start("place_order", ORDER | {"address": ""})
    assert await shipped.result() == "parcel-7"
    with pytest.raises(perdure.WorkflowFailed, match="no address"):
        await failed.result()
    assert await activities_of(shipped) == ["reserve", "charge", "ship"]
    assert await activities_of(failed) == ["reserve", "charge", "ship", "refund", "release"]


async def test_an_approval_is_decided_or_expires(env):
    await serve_example(env, "approval")
    decided, forgotten = await env.start("approve_expense", "a desk"), await env.start("approve_expense", "a yacht")
    await env.sleep(timedelta(days=2, hours=1))
    assert await decided.query("reminders") == 2
    await decided.signal("decision", {"approved": True, "by": "Ada"})
    assert [await decided.result(), await forgotten.result()] == ["approved by Ada", "expired"]


async def test_the_fan_out_continues_as_new(env):
    await serve_example(env, "fan_out")
    handle = await env.start("count_book", 210)
    assert await handle.result() == 210 * 5
    assert len(await activities_of(handle)) == 10


async def test_a_service_is_retried_with_one_key_and_its_refusal_is_final(env, monkeypatch):
    keys = []

    async def payments(request):
        keys.append(request.headers["Idempotency-Key"])
        cents = (await request.json())["cents"]
        if cents > 1000:
            return web.Response(status=402, text="Insufficient funds")
        return web.json_response({"id": "r1", "cents": cents}, status=200 if len(keys) == 3 else 503)

    app = web.Application()
    app.router.add_post("/payments", payments)
    await serve_example(env, "calling_a_service")
    async with TestServer(app) as service:
        monkeypatch.setenv("PAYMENTS_URL", f"http://127.0.0.1:{service.port}")
        assert await env.execute("pay", "ada", 500) == {"id": "r1", "cents": 500}
        with pytest.raises(perdure.WorkflowFailed, match="PaymentRefused: Insufficient funds"):
            await env.execute("pay", "ada", 5000)
    assert [key == keys[0] for key in keys] == [True, True, True, False]


async def test_a_service_hosts_its_own_activities(perdure_env, tmp_path):
    port = free_port()
    command = [sys.executable, "-u", EXAMPLES / "hosting_activities" / "service.py", port]
    service = Process(command, tmp_path / "log", ready="Running on", env={"PERDURE_ADDRESS": perdure_env.address})
    await serve_example(perdure_env, "hosting_activities")
    try:
        await to_thread(service.start)
        assert await perdure_env.execute("buy", "tea", 3) == "7 tea left"
        with await to_thread(urllib.request.urlopen, f"http://127.0.0.1:{port}/stock") as response:
            assert json.load(response) == {"tea": 7}
    finally:
        service.kill()

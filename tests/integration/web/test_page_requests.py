"""What the web page does with requests that its own links and forms would not make."""

import aiohttp
import pytest
from temporalio.api.common.v1 import Payload

from tests.integration import sample_app


@pytest.fixture
async def http(server, client):
    await client.start("waiting", id="open", task_queue="none")
    async with aiohttp.ClientSession(f"http://{server.http_address}") as session:
        yield session


async def signals(client):
    events = (await client.handle("open").history()).events
    return [it.workflow_execution_signaled_event_attributes.signal_name for it in events[2:]]


async def test_it_answers_only_to_its_own_names(http):
    expected = {"localhost:1": 200, "[::1]:1": 200, "perdure.example": 200, "other.example": 421, "localhost.x": 421}
    for host, status in expected.items():
        assert (await http.get("/run?id=open", headers={"Host": host})).status == status, host


async def test_a_form_must_come_from_the_page(http, server, client):
    own = f"http://{server.http_address}"
    for headers in [
        {},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": own, "Sec-Fetch-Site": "none"},
    ]:
        assert (await http.post("/signal?id=open", data={"name": "go"}, headers=headers)).status == 403
    assert (await http.get("/signal?id=open&name=go")).status == 200
    assert await signals(client) == []

    for name in ("go", "go", "stop"):
        response = await http.post("/signal?id=open", data={"name": name, "nonce": "1"}, headers={"Origin": own})
        assert response.status == 200
    assert await signals(client) == ["go", "stop"]


async def test_bad_addresses_are_explained(http):
    for path, status, words in [
        ("/run?id=gone", 404, "gone"),
        ("/run", 400, "workflow_id"),
        ("/runs?ns=elsewhere", 404, "elsewhere"),
        ("/runs?page=%C3%A9", 400, "token"),
        ("/runs?status=Lost", 400, "Lost"),
        ("/run?id=open&page=-1", 400, "not a number"),
        ("/run?id=open&page=99&show=odd", 200, "no steps yet"),
        ("/event?id=open&event=3", 404, "no event 3"),
        ("/events?id=open&from=" + "9" * 30, 400, "not a number"),
        ("/rerun?id=open", 200, "no activity, timer or child"),
    ]:
        response = await http.get(path)
        assert (response.status, words in await response.text()) == (status, True), path


async def test_payloads_are_cut_short_in_the_timeline_and_whole_in_their_event(http, client, worker):
    await client.execute(sample_app.echo, "x" * 1_000_000 + "end", id="large", task_queue=sample_app.QUEUE)
    timeline = await (await http.get("/run?id=large")).text()
    assert len(timeline) < 20_000 and "Show all" in timeline
    assert "xend" in await (await http.get("/event?id=large&event=1")).text()


async def test_a_warning_is_shown_once(http, client):
    await client.set_policy("tight", {"limits": {"historyEvents": 10}})
    for _ in range(6):
        await client.handle("open").signal("more")
    assert (await (await http.get("/run?id=open")).text()).count("stalls past 10") == 1


async def test_what_cannot_be_read_is_named(http, client):
    sealed = Payload(metadata={"encoding": b"binary/encrypted"}, data=b"\xff" * 9)
    await client.start("odd", sealed, id="odd", task_queue="none", header={"perdure-definition": {"format": 0}})
    text = await (await http.get("/run?id=odd")).text()
    assert "9 bytes of binary/encrypted" in text and "cannot be drawn" in text

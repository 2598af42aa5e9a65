"""The FastAPI example, under uvicorn in a process of its own."""

import asyncio
import json
import sys

import aiohttp
import pytest

from tests.support.processes import Process, free_port
from tests.support.tools import REPOSITORY


@pytest.fixture
async def http(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_ADDRESS", server.address)
    port, folder = free_port(), REPOSITORY / "examples" / "fastapi_service"
    command = [sys.executable, "-m", "uvicorn", "service:app", "--port", str(port)]
    service = Process(command, tmp_path / "service.log", ready="Uvicorn running", cwd=folder)
    # On a thread, since the server that it waits for runs on this loop.
    await asyncio.to_thread(service.__enter__)
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
            yield session
    finally:
        await asyncio.to_thread(service.__exit__, None, None, None)


async def events_in(response):
    while block := await response.content.readuntil(b"\n\n"):
        fields = dict(line.split(": ", 1) for line in block.decode().strip().splitlines())
        yield fields.get("id"), fields["event"], json.loads(fields["data"])


async def test_it_starts_a_run_once_and_resumes_its_stream(http):
    assert (await http.get("/answers/first/events")).status == 404
    for text in ("Is it durable?", "A repeat"):
        assert (await http.put("/answers/first", json={"text": text})).status == 202
    async with http.get("/answers/first/events") as response:
        assert await anext(events_in(response)) == ("0", "token", "You ")
    async with http.get("/answers/first/events", headers={"Last-Event-ID": "0"}) as response:
        *tokens, last = [event async for event in events_in(response)]
    assert "".join(text for _, _, text in tokens) == "asked: Is it durable? "
    assert last == (None, "done", "You asked: Is it durable?")

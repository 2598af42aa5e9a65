"""Slow links and silent ones, through a relay that buffers as a tunnel does."""

import asyncio
import contextlib
import random
import sys
import time

import pytest
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client

from perdure_protocol import calls
from perdure_protocol.errors import Unavailable
from perdure_protocol.stream import keepalive
from perdure_protocol.stream.keepalive import MAX_SILENCE_SECONDS
from perdure_protocol.util.background import retry_forever
from tests.support.listeners import connect, serve_calls
from tests.support.processes import Process, eventually

TWO_MEGABITS = 250_000
# Random, since Temporal's SDK compresses its requests.
LARGE = random.Random(0).randbytes(1_500_000)


class Relay:
    def __init__(self, upstream, bytes_per_second):
        self._upstream = upstream.split(":")
        self._rate = bytes_per_second
        self._links = []
        self.connections = 0
        self._silent_up_to = 0

    async def start(self, stack):
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        stack.push_async_callback(self._close, server)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        return self

    def go_silent(self):
        """The open connections stay open, and carry nothing more."""
        self._silent_up_to = self.connections

    async def _serve(self, reader, writer):
        self._links.append(asyncio.current_task())
        self.connections = number = self.connections + 1
        far_reader, far_writer = await asyncio.open_connection(*self._upstream)
        with contextlib.closing(writer), contextlib.closing(far_writer), contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(self._copy(reader, far_writer, number), self._copy(far_reader, writer, number))

    async def _copy(self, reader, writer, number):
        with contextlib.suppress(OSError):
            while data := await reader.read(16_384):
                await asyncio.sleep(len(data) / self._rate)
                if number > self._silent_up_to:
                    writer.write(data)

    async def _close(self, server):
        server.close()
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links)


def serve(stack, answer, for_peers=False):
    return serve_calls(stack, {calls.QUERY: answer}, for_peers=for_peers)


def asking(data=b""):
    return api.QueryWorkflowRequest(query={"query_args": {"payloads": [{"data": data}]}})


async def opposite(request):
    """Answers a small request with much, and a large one with nothing."""
    sent = request.query.query_args.payloads[0].data
    return api.QueryWorkflowResponse(query_result={"payloads": [{"data": b"" if sent == LARGE else LARGE}]})


async def test_large_requests_and_replies_cross_a_slow_link_on_one_connection(stack):
    address = await serve(stack, opposite)

    async def with_perdure(address, request):
        return await connect(stack, address).call(calls.QUERY, request)

    async def with_temporal(address, request):
        return await (await Client.connect(address, lazy=True)).workflow_service.query_workflow(request)

    async def cross(call, sent, expected):
        relay = await Relay(address, TWO_MEGABITS).start(stack)
        reply = await call(relay.address, asking(sent))
        assert reply.query_result.payloads[0].data == expected
        assert relay.connections == 1

    directions = [(LARGE, b""), (b"", LARGE)]
    await asyncio.gather(*(cross(call, *each) for call in (with_perdure, with_temporal) for each in directions))


@pytest.mark.parametrize(("service", "reason"), [("Frontend", "went silent"), ("History", "ping timeout")])
async def test_a_silent_connection_is_given_up_for_a_new_one(stack, service, reason):
    async def at_once(request):
        return api.QueryWorkflowResponse()

    relay = await Relay(await serve(stack, at_once, for_peers=service == "History"), 10**9).start(stack)
    endpoint = connect(stack, relay.address, service)
    await endpoint.call(calls.QUERY, asking())

    relay.go_silent()

    with pytest.raises(Unavailable, match=reason):
        await endpoint.call(calls.QUERY, asking())
    await retry_forever(lambda: endpoint.call(calls.QUERY, asking()))
    assert relay.connections == 2


async def test_neither_a_blocked_event_loop_nor_a_long_wait_is_taken_for_silence(stack):
    async def slowly(request):
        await asyncio.sleep(MAX_SILENCE_SECONDS + 1)
        time.sleep(MAX_SILENCE_SECONDS + 1)
        await asyncio.sleep(0.1)
        return api.QueryWorkflowResponse(query_rejected={"status": 1})

    reply = await connect(stack, await serve(stack, slowly)).call(calls.QUERY, asking())

    assert reply.query_rejected.status == 1


# Once told that both its calls are open, it sleeps in C without releasing the interpreter's lock.
BLOCKING_WORKER = """
import asyncio, ctypes, sys
from perdure_protocol import calls
from perdure_protocol.stream.client import StreamEndpoint

async def main():
    endpoint = StreamEndpoint(sys.argv[1])
    session = endpoint.call(calls.KEEP_ALIVE, calls.KEEP_ALIVE.request(session="s"))
    await endpoint.call(calls.QUERY, calls.QUERY.request())
    ctypes.PyDLL(None).sleep(600)

asyncio.run(main())
"""


@pytest.mark.parametrize("ending", ["freeze", "kill"])
async def test_a_session_outlasts_a_held_interpreter_lock_but_not_its_process(stack, tmp_path, monkeypatch, ending):
    monkeypatch.setattr(keepalive, "API_SERVER", keepalive.API_SERVER._replace(ping_after=0.5, ping_timeout=1.5))
    sessions, ended = [], []

    async def keep_alive(request):
        sessions.append(request.session)
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(request.session)

    async def once_both_are_open(request):
        await eventually(lambda: len(sessions) == 2)
        return api.QueryWorkflowResponse()

    address = await serve_calls(stack, {calls.KEEP_ALIVE: keep_alive, calls.QUERY: once_both_are_open})
    worker = stack.enter_context(Process([sys.executable, "-c", BLOCKING_WORKER, address], tmp_path / "log"))

    await eventually(lambda: ended)
    # A connection that says nothing is dropped after as long as the worker's second one would be.
    reader, writer = await asyncio.open_connection(*address.split(":"))
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        await reader.read()
    assert (sessions, ended) == (["s", "s"], ["s"])

    getattr(worker, ending)()
    await eventually(lambda: len(ended) == 2)

"""The addresses in the manifests, on both families."""

import socket
import threading
from urllib.request import ProxyHandler, build_opener

import pytest
from aiohttp import web

from perdure_cli.probes import serve_probes
from perdure_protocol import calls
from perdure_protocol.endpoint import Handlers
from perdure_protocol.stream.client import StreamEndpoint
from perdure_server import http
from perdure_server.listeners import Listener
from tests.support.processes import free_port


def loopbacks():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return ["127.0.0.1"]
    return ["127.0.0.1", "::1"]


@pytest.fixture(params=["with IPv6", "without IPv6"])
def reachable_at(request, monkeypatch):
    if request.param == "with IPv6":
        return loopbacks()
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    return ["127.0.0.1"]


async def test_a_server_answers_http_on_every_family(stack, reachable_at):
    address = await http.listen(stack, web.Application(), "[::]:0")
    for host in reachable_at:
        socket.create_connection((host, int(address.removeprefix("[::]:")))).close()


def test_a_worker_answers_probes_on_every_family(reachable_at):
    port = free_port()
    with serve_probes(f"[::]:{port}", threading.Event(), None):
        for host in reachable_at:
            url = f"http://[{host}]:{port}/livez" if ":" in host else f"http://{host}:{port}/livez"
            with build_opener(ProxyHandler({})).open(url) as response:
                assert response.status == 200


@pytest.mark.parametrize("pod_ip", loopbacks())
async def test_a_peer_is_reached_at_the_address_that_it_announces(stack, pod_ip):
    async def answer(request):
        return calls.GET_SYSTEM_INFO.response(server_version="1")

    handlers = Handlers()
    handlers.add(calls.GET_SYSTEM_INFO, answer)
    listener = Listener(f"[{pod_ip}]:0", None, for_peers=True)
    stack.push_async_callback(listener.close)
    await listener.serve_peers({"history": handlers})
    endpoint = StreamEndpoint(listener.address, "History")
    stack.push_async_callback(endpoint.close)

    assert (await endpoint.call(calls.GET_SYSTEM_INFO, calls.GET_SYSTEM_INFO.request())).server_version == "1"

"""A real listener with made-up handlers, for tests of the transport."""

from perdure_protocol.endpoint import Handlers
from perdure_protocol.stream.client import StreamEndpoint
from perdure_server.listeners import Listener


async def serve_calls(stack, answers, *, for_peers=False, tls=None, identify=False):
    """Serves a handler for each call, and returns the address."""
    handlers = Handlers()
    for call, answer in answers.items():
        handlers.add(call, answer)
    listener = Listener("127.0.0.1:0", tls, for_peers)
    stack.push_async_callback(listener.close)
    await (listener.serve_peers({"history": handlers}) if for_peers else listener.serve_api(handlers, identify))
    return listener.address


def connect(stack, address, service="Frontend", credentials=None):
    endpoint = StreamEndpoint(address, service, credentials)
    stack.push_async_callback(endpoint.close)
    return endpoint

"""What gRPC promises, with grpcio at the other end."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from temporalio.api.workflowservice import v1 as api

from perdure_operator.frontend.sdks import calling_sdk
from perdure_protocol import calls, limits
from perdure_protocol.credentials import Tls
from perdure_protocol.endpoint import caller, time_left
from perdure_protocol.errors import CallError, Moved, NotFound, Unavailable
from perdure_protocol.stream.keepalive import API_CLIENT
from perdure_protocol.transport.channel import Channel
from perdure_protocol.transport.client import ClientStream
from perdure_protocol.transport.wire import prefixed
from tests.support.fake_kubernetes import new_authority, write_certificate
from tests.support.listeners import connect, serve_calls
from tests.support.processes import eventually, free_port

QUERY = "/temporal.api.workflowservice.v1.WorkflowService/QueryWorkflow"


async def query_on(stack, handler, **options):
    address = await serve_calls(stack, {calls.QUERY: handler}, **options)
    channel = await stack.enter_async_context(grpc.aio.insecure_channel(address))
    return channel.unary_unary(QUERY, api.QueryWorkflowRequest.SerializeToString, api.QueryWorkflowResponse.FromString)


async def echo(request):
    return api.QueryWorkflowResponse(query_result={"payloads": [{"data": request.namespace.encode()}]})


class Waiting:
    """A handler that never answers."""

    def __init__(self):
        self.begun = self.cancelled = 0

    async def __call__(self, request):
        self.begun += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled += 1


@pytest.mark.parametrize("compression", list(grpc.Compression))
async def test_a_request_is_decompressed_and_held_to_the_limit(stack, compression):
    query = await query_on(stack, echo)

    too_large = query(api.QueryWorkflowRequest(namespace="x" * limits.MESSAGE_BYTES), compression=compression)
    assert await too_large.code() is StatusCode.RESOURCE_EXHAUSTED
    assert (await too_large.details()).startswith("grpc: received message larger than max")

    reply = await query(api.QueryWorkflowRequest(namespace="x" * 100_000), compression=compression)
    assert reply.query_result.payloads[0].data == b"x" * 100_000


async def test_a_handler_sees_the_token_the_sdk_and_the_deadline_of_its_own_call(stack):
    seen = []

    async def note(request):
        seen.append((caller.get().token, calling_sdk.get(), time_left(10_000) > 1000))
        return api.QueryWorkflowResponse()

    query = await query_on(stack, note, identify=True)
    metadata = [("authorization", "Bearer secret"), ("client-name", "temporal-go"), ("client-version", "1.2.3")]
    await query(api.QueryWorkflowRequest(), metadata=metadata, timeout=100)
    await query(api.QueryWorkflowRequest())

    assert seen == [(b"secret", ("temporal-go", "1.2.3"), False), (b"", ("", ""), True)]


async def test_thousands_of_calls_are_cancelled_at_once_and_the_connection_carries_on(stack):
    query = await query_on(stack, waiting := Waiting())
    survivor, *others = [query(api.QueryWorkflowRequest()) for _ in range(1501)]
    await eventually(lambda: waiting.begun == 1501)

    for call in others:
        call.cancel()

    await eventually(lambda: waiting.cancelled >= 1500)
    query(api.QueryWorkflowRequest())
    await eventually(lambda: waiting.begun == 1502)
    assert waiting.cancelled == 1500
    assert not survivor.done()


async def test_health_can_be_watched_and_an_unknown_name_is_refused(stack):
    channel = await stack.enter_async_context(grpc.aio.insecure_channel(await serve_calls(stack, {})))
    health = health_pb2_grpc.HealthStub(channel)

    assert (await health.Watch(health_pb2.HealthCheckRequest()).read()).status == health_pb2.HealthCheckResponse.SERVING
    assert await health.Check(health_pb2.HealthCheckRequest(service="other")).code() is StatusCode.NOT_FOUND
    assert await channel.unary_unary("/other.Service/Method")(b"").code() is StatusCode.UNIMPLEMENTED


def open_channel(stack, address, tls=None):
    channel = Channel(address, tls, API_CLIENT, 10)
    stack.push_async_callback(channel.close)
    return channel


async def test_the_server_ends_a_call_at_its_deadline(stack):
    channel = open_channel(stack, await serve_calls(stack, {calls.QUERY: (waiting := Waiting())}))

    # This stream has no deadline of its own.
    connection = await channel.connect()
    call = ClientStream(connection, QUERY.encode(), [(b"grpc-timeout", b"1m")])
    connection.http.send_data(call.id, prefixed(b""), end_stream=True)

    await eventually(lambda: waiting.cancelled and not call.is_open)


async def grpcio_server(stack, handler, port=0):
    server = grpc.aio.server()
    methods = {"Method": grpc.unary_unary_rpc_method_handler(handler)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Service", methods)])
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    stack.push_async_callback(server.stop, None)
    return server, f"127.0.0.1:{port}"


async def test_the_client_tells_a_call_that_was_not_sent_from_one_whose_outcome_is_unknown(stack):
    waiting = Waiting()

    async def wait(request, context):
        await waiting(request)

    server, address = await grpcio_server(stack, wait)
    channel = open_channel(stack, address)
    in_flight = asyncio.ensure_future(channel.call(b"/Service/Method", b"", (), 60))
    await eventually(lambda: waiting.begun)

    await server.stop(None)

    with pytest.raises(CallError) as unknown:
        await in_flight
    assert not isinstance(unknown.value, Moved)
    with pytest.raises(Moved):
        await channel.call(b"/Service/Method", b"", (), 60)


async def test_a_server_that_stops_gracefully_answers_what_it_has_and_the_next_one_is_dialled(stack):
    port, begun, release = free_port(), asyncio.Event(), asyncio.Event()

    async def slowly(request, context):
        begun.set()
        await release.wait()
        return request

    first, address = await grpcio_server(stack, slowly, port)
    channel = open_channel(stack, address)
    large = bytes(3 * limits.MIB)
    in_flight = asyncio.ensure_future(channel.call(b"/Service/Method", large, (), 60))
    await begun.wait()
    connection = await channel.connect()

    stopping = asyncio.ensure_future(first.stop(60))
    await eventually(lambda: not connection.takes_calls)
    release.set()

    assert await in_flight == large
    await stopping
    await grpcio_server(stack, slowly, port)
    assert await channel.call(b"/Service/Method", b"again", (), 60) == b"again"


async def test_the_client_reads_a_refusal_in_another_script(stack):
    async def refuse(request, context):
        await context.abort(StatusCode.NOT_FOUND, "100% 語")

    _, address = await grpcio_server(stack, refuse)
    with pytest.raises(NotFound, match=r"^100% 語$"):
        await open_channel(stack, address).call(b"/Service/Method", b"", (), 60)


async def test_a_listener_that_stops_says_so_to_its_open_calls(stack):
    listening = await stack.enter_async_context(contextlib.AsyncExitStack())
    address = await serve_calls(listening, {calls.QUERY: (waiting := Waiting())})
    call = (await stack.enter_async_context(grpc.aio.insecure_channel(address))).unary_unary(QUERY)(b"")
    await eventually(lambda: waiting.begun)

    await listening.aclose()

    assert (await call.code(), await call.details()) == (StatusCode.UNAVAILABLE, "This host is stopping.")
    assert waiting.cancelled == 1


async def test_a_failure_to_connect_names_its_likely_cause(stack, tmp_path):
    ours, foreign = (write_certificate(tmp_path / name, new_authority()) for name in ("ours", "foreign"))
    address = await serve_calls(stack, {}, tls=Tls.in_folder(ours))

    for target, tls, cause in [
        (f"127.0.0.1:{free_port()}", None, "Connection refused"),
        (address, None, "need TLS"),
        (address, Tls(foreign / "ca.crt"), "certificate verify failed"),
        (address, Tls.in_folder(ours, server_name="other"), "not valid for 'other'"),
        (address, Tls(ours / "ca.crt"), "this client's certificate"),
    ]:
        with pytest.raises(Moved, match=cause):
            await open_channel(stack, target, tls).connect()


async def test_a_call_whose_refusal_cannot_be_read_fails(stack):
    class Garbled(CallError):
        def to_status(self):
            return SimpleNamespace(SerializeToString=lambda: b"\xff")

    def refuse(request):
        raise Garbled("")

    endpoint = connect(stack, await serve_calls(stack, {calls.QUERY: refuse}))

    with pytest.raises(Unavailable, match="not a batch of replies"):
        await asyncio.wait_for(endpoint.call(calls.QUERY, api.QueryWorkflowRequest()), 20)

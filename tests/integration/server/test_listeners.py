import asyncio
import socket

import grpc
import pytest
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client

from perdure_protocol import calls
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import Moved, NotFound
from perdure_protocol.stream.client import StreamEndpoint
from perdure_server.listeners import Listener


async def serve(stack, handler):
    handlers = Handlers()
    handlers.add(calls.GET_SYSTEM_INFO, handler)
    listener = Listener("127.0.0.1:0", None)
    stack.push_async_callback(listener.close)
    await listener.serve_api(handlers, identify=False)
    return listener.address


async def test_every_call_of_a_burst_is_answered(stack):
    async def answer(request):
        return api.GetSystemInfoResponse(server_version="1")

    address = await serve(stack, answer)
    service = (await Client.connect(address)).workflow_service

    replies = await asyncio.gather(*(service.get_system_info(api.GetSystemInfoRequest()) for _ in range(2000)))

    assert {reply.server_version for reply in replies} == {"1"}


async def test_a_long_refusal_in_another_script_keeps_its_code(stack):
    async def refuse(request):
        raise NotFound("語" * 2000)

    address = await serve(stack, refuse)
    channel = await stack.enter_async_context(grpc.aio.insecure_channel(address))

    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await channel.unary_unary("/temporal.api.workflowservice.v1.WorkflowService/GetSystemInfo")(b"")

    assert refusal.value.code() is grpc.StatusCode.NOT_FOUND
    assert refusal.value.details().startswith("語" * 100)


async def test_a_server_that_accepts_and_says_nothing_is_given_up_before_grpc_would(stack):
    mute = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    endpoint = StreamEndpoint(f"127.0.0.1:{mute.getsockname()[1]}")
    stack.push_async_callback(endpoint.close)

    with pytest.raises(Moved, match="Cannot reach"):
        async with asyncio.timeout(18):
            await endpoint.call(calls.GET_SYSTEM_INFO, api.GetSystemInfoRequest())

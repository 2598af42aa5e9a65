import asyncio

from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client

from perdure_protocol import calls
from perdure_protocol.endpoint import Handlers
from perdure_server.listeners import Listener


async def test_every_call_of_a_burst_is_answered(stack):
    async def answer(request):
        return api.GetSystemInfoResponse(server_version="1")

    handlers = Handlers()
    handlers.add(calls.GET_SYSTEM_INFO, answer)
    listener = Listener("127.0.0.1:0", None)
    stack.push_async_callback(listener.close)
    await listener.serve_api(handlers, identify=False)
    service = (await Client.connect(listener.address)).workflow_service

    replies = await asyncio.gather(*(service.get_system_info(api.GetSystemInfoRequest()) for _ in range(2000)))

    assert {reply.server_version for reply in replies} == {"1"}

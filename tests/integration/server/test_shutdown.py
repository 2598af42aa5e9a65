import asyncio

import pytest
from temporalio.api.workflowservice import v1 as api

import perdure
from perdure_protocol import calls
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import CallError, Moved, Unavailable, Unimplemented
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest, CompleteAndContinueResponse, KeepAliveRequest
from perdure_protocol.stream import server as streams
from perdure_protocol.stream.client import StreamEndpoint
from perdure_server.listeners import Listener
from tests.support.processes import eventually


async def test_a_stopping_host_answers_a_step_in_progress_and_waits_for_no_long_poll(stack, monkeypatch):
    monkeypatch.setattr(streams, "_DRAIN_SECONDS", 600)
    handlers, begun, committed = Handlers(), asyncio.Event(), asyncio.Event()

    async def advance(request):
        begun.set()
        await committed.wait()
        return CompleteAndContinueResponse(started_event_id=7)

    async def refusal():
        with pytest.raises(CallError) as refused:
            await endpoint.call(calls.GET_SYSTEM_INFO, api.GetSystemInfoRequest())
        return None if refused.type is Unimplemented else refused.value

    handlers.add(calls.COMPLETE_AND_CONTINUE, advance)
    handlers.add(calls.KEEP_ALIVE, lambda request: asyncio.Event().wait())
    listener = Listener("127.0.0.1:0", None)
    await listener.serve_api(handlers, identify=False)
    endpoint = StreamEndpoint(listener.address)
    stack.push_async_callback(endpoint.close)
    attending = asyncio.ensure_future(endpoint.call(calls.KEEP_ALIVE, KeepAliveRequest()))
    stepping = asyncio.ensure_future(endpoint.call(calls.COMPLETE_AND_CONTINUE, CompleteAndContinueRequest()))
    await begun.wait()

    closing = asyncio.ensure_future(listener.close())
    assert isinstance(await eventually(refusal), Moved)
    committed.set()

    assert (await stepping).started_event_id == 7
    await closing
    with pytest.raises(Unavailable):
        await attending


async def test_an_activity_whose_start_the_worker_never_heard_of_costs_no_attempt(server):
    once, ran, release = perdure.RetryPolicy(max_attempts=1), [], asyncio.Event()

    class LosesOneReply:
        lose = False

        async def call(self, call, request):
            reply = await server.frontend.call(call, request)
            if call is calls.COMPLETE_AND_CONTINUE and self.lose and reply.eager:
                self.lose = False
                raise Unavailable("The host was killed after its commit.")
            return reply

    @perdure.activity(retry=once)
    async def work(name: str) -> str:
        ran.append(name)
        await release.wait()
        return name

    @perdure.workflow
    async def working(name: str) -> str:
        return await work(name)

    client = perdure.Client(lossy := LosesOneReply())
    async with perdure.Worker(client, task_queue="q", workflows=[working], activities=[work]):
        held = await client.start(working, "held", task_queue="q")
        await eventually(lambda: ran)
        lossy.lose = True
        unheard = await client.start(working, "unheard", task_queue="q")
        await eventually(lambda: "unheard" in ran)
        release.set()
        assert [await held.result(), await unheard.result()] == ["held", "unheard"]
    assert not lossy.lose
    assert ran == ["held", "unheard"]

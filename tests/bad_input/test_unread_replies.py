import grpc

from perdure_protocol import calls
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from perdure_protocol.stream import server as streams
from tests.support.listeners import serve_calls

REQUESTS = 60


async def test_a_caller_that_reads_no_replies_is_not_heard_until_it_does(stack, monkeypatch):
    monkeypatch.setattr(streams, "_MAX_UNSENT_BYTES", 2**20)
    heard = []

    async def large_answer(request):
        heard.append(request)
        return calls.GET_SYSTEM_INFO.response(server_version="x" * 2**20)

    async def nothing(request):
        return calls.GET_CLUSTER_INFO.response()

    address = await serve_calls(stack, {calls.GET_SYSTEM_INFO: large_answer, calls.GET_CLUSTER_INFO: nothing})
    channel = await stack.enter_async_context(grpc.aio.insecure_channel(address, [("grpc.http2.bdp_probe", 0)]))
    stream = channel.stream_stream("/perdure.v1.Frontend/Exchange", Batch.SerializeToString, Batch.FromString)()
    # Its answer shows that the server has read all that was sent before it, and that other calls still get through.
    round_trip = channel.unary_unary("/temporal.api.workflowservice.v1.WorkflowService/GetClusterInfo")

    for id in range(REQUESTS):
        await stream.write(Batch(frames=[Frame(id=id, call=calls.GET_SYSTEM_INFO.name)]))
        await round_trip(b"")

    assert len(heard) < 10
    answered = []
    while len(answered) < REQUESTS:
        answered += [frame.id for frame in (await stream.read()).frames]
    assert answered == list(range(REQUESTS))

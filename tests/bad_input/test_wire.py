"""Bytes that are not what they should be, sent to a real server over gRPC."""

import asyncio
import logging
import math
import random

import grpc
import pytest
from google.rpc.status_pb2 import Status
from grpc import StatusCode
from temporalio.api.workflowservice.v1 import GetSystemInfoResponse, StartWorkflowExecutionRequest

from perdure_operator.frontend.grpc_services import SERVICES
from perdure_protocol import calls
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from tests.support.caps import within_caps

NOT_PROTOBUF = [b"\xff", b"\x0a\x05ab", b"\x0a\xff\xff\xff\xff\x0f", b"\x0b" * 5000, b"\x00"]
REFUSALS = {StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND, StatusCode.UNIMPLEMENTED}


@pytest.fixture
async def channel(server, caplog):
    async with grpc.aio.insecure_channel(server.address) as channel:
        yield channel
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def exchange(channel):
    return channel.stream_stream("/perdure.v1.Frontend/Exchange", response_deserializer=Batch.FromString)()


def start(id):
    request = StartWorkflowExecutionRequest(
        namespace="default", workflow_id=id, workflow_type={"name": "a"}, task_queue={"name": "a"}
    )
    return request.SerializeToString()


async def replies_to(stream, ids):
    replies = {}
    while not replies.keys() >= set(ids):
        replies |= {frame.id: frame for frame in (await stream.read()).frames}
    return replies


async def test_every_method_refuses_what_is_not_its_request(server, channel):
    served = {call.name for call in server.frontend.calls()}

    async def code_of(method, body):
        try:
            await channel.unary_unary(f"/{method.containing_service.full_name}/{method.name}")(body)
        except grpc.aio.AioRpcError as error:
            assert error.details()
            return error.code()
        return StatusCode.OK

    methods = [method for service in SERVICES for method in service.methods]
    assert len(methods) > 100
    for method in methods:
        *broken, empty = await asyncio.gather(*(code_of(method, body) for body in [*NOT_PROTOBUF, b""]))
        expected = StatusCode.INVALID_ARGUMENT if method.name in served else StatusCode.UNIMPLEMENTED
        assert set(broken) == {expected}, method.name
        assert empty in REFUSALS or method.name.startswith(("Get", "List")), method.name


@pytest.mark.parametrize("seed", range(3))
async def test_bad_frames_do_not_fail_the_good_ones_in_their_batch(server, channel, seed):
    choice = random.Random(seed).choice
    names = [*(call.name for call in server.frontend.calls()), calls.OFFER_TASKS.name, "Unknown", "\0", "x" * 100_000]
    timeouts = [0, -1, 1e-30, 3e38, math.inf, -math.inf, math.nan]
    frames = []
    for number, name in enumerate(names):
        frames += [
            Frame(id=4 * number, call=name, body=choice(NOT_PROTOBUF), timeout=choice(timeouts), failed=choice([0, 1])),
            Frame(id=4 * number + 1, call=calls.START.name, body=start(f"good{number}"), timeout=choice([0, math.inf])),
            # The withdrawal of a call that was never made, and calls that share an id.
            Frame(id=4 * number + 2),
            Frame(id=2**64 - 1, call=calls.START.name, body=start("shared"), timeout=choice(timeouts)),
        ]
    stream = exchange(channel)
    with within_caps():
        await stream.write(b"")
        await stream.write(Batch(frames=frames).SerializeToString())
        replies = await replies_to(stream, [frame.id for frame in frames if frame.call])
    for number, name in enumerate(names):
        refusal = Status.FromString(replies[4 * number].body)
        assert replies[4 * number].failed, name
        assert refusal.code in {code.value[0] for code in REFUSALS}
        assert 0 < len(refusal.message) < 1000
        assert not replies[4 * number + 1].failed
        assert 4 * number + 2 not in replies
    stream.cancel()


@pytest.mark.parametrize("garbage", NOT_PROTOBUF, ids=range(len(NOT_PROTOBUF)))
async def test_what_is_not_a_batch_ends_only_its_own_stream(channel, garbage):
    good, bad = exchange(channel), exchange(channel)
    await good.wait_for_connection()
    await bad.write(garbage)
    assert await bad.code() is StatusCode.INVALID_ARGUMENT
    await good.write(Batch(frames=[Frame(id=1, call=calls.GET_SYSTEM_INFO.name)]).SerializeToString())
    assert GetSystemInfoResponse.FromString((await replies_to(good, [1]))[1].body).server_version
    good.cancel()

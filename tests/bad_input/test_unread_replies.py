import asyncio
from types import SimpleNamespace

from perdure_protocol import calls
from perdure_protocol.endpoint import Caller, Handlers
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from perdure_protocol.stream.server import Streams, _Stream
from tests.support.virtual_time import run_in_virtual_time

REQUESTS = 150


def test_a_caller_that_reads_no_replies_is_not_heard_until_it_does():
    async def script():
        sent, written, reading = [], [], asyncio.Event()

        async def large_answer(request):
            return calls.GET_SYSTEM_INFO.response(server_version="x" * 2**20)

        async def requests():
            for id in range(REQUESTS):
                sent.append(id)
                yield Batch(frames=[Frame(id=id, call=calls.GET_SYSTEM_INFO.name)]).SerializeToString()
                await asyncio.sleep(0.001)
            await asyncio.sleep(1)

        async def write(batch):
            await reading.wait()
            written.extend(frame.id for frame in Batch.FromString(batch).frames)

        handlers = Handlers()
        handlers.add(calls.GET_SYSTEM_INFO, large_answer)
        stream = _Stream(handlers, Caller(), Streams())
        serving = asyncio.create_task(stream.serve(requests(), SimpleNamespace(write=write)))
        await asyncio.sleep(60)
        assert len(sent) < 100
        reading.set()
        await serving
        assert written == list(range(REQUESTS))

    run_in_virtual_time(script())

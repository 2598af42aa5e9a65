"""The server end of a batched stream."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator
from functools import partial

import grpc
from google.protobuf.message import DecodeError

from perdure_protocol import limits
from perdure_protocol.endpoint import Caller, Handlers, caller, deadline
from perdure_protocol.errors import CallError, Moved, ResourceExhausted
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from perdure_protocol.stream.frames import PRESENT_TOKEN, Service, WriteBuffer
from perdure_protocol.stream.keepalive import announce_and_write, send_heartbeats

_DRAIN_SECONDS = 2


class Streams:
    """The streams that one listener has open."""

    def __init__(self) -> None:
        self.draining = False
        self.open: dict[_Stream, None] = {}

    async def drain(self) -> None:
        """Refuses new calls, and waits until the replies that may carry a started task are written."""
        self.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                for stream in list(self.open):
                    while stream in self.open and stream.owes_replies():
                        await asyncio.sleep(0.005)


def stream_service(service: Service, handlers: Handlers, streams: Streams) -> grpc.GenericRpcHandler:
    async def exchange(batches: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        await context.send_initial_metadata(())
        stream = _Stream(handlers, caller_of(context), streams)
        streams.open[stream] = None
        try:
            await stream.serve(batches, context, heartbeats=service == "Frontend")
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "A message on the stream is not a Batch.")
        except CallError as error:
            await context.abort(error.code, error.message)
        finally:
            del streams.open[stream]

    return grpc.method_handlers_generic_handler(
        f"perdure.v1.{service}", {"Exchange": grpc.stream_stream_rpc_method_handler(exchange)}
    )


def caller_of(context: "grpc.aio.ServicerContext[bytes, bytes]") -> Caller:
    for key, value in context.invocation_metadata() or ():
        if key == "authorization" and str(value)[:7].lower() == "bearer ":
            return Caller(str(value)[7:].encode(errors="replace"))
    tls = context.auth_context()
    names = (*tls.get("x509_common_name", ()), *tls.get("x509_subject_alternative_name", ()))
    return Caller(certified=tuple(name.decode(errors="replace") for name in names))


class _Stream:
    def __init__(self, handlers: Handlers, who: Caller, streams: Streams) -> None:
        self._streams = streams
        self._handlers = handlers
        self._caller = who
        self._loop = asyncio.get_running_loop()
        self._write_buffer = WriteBuffer()
        self._called = asyncio.Event()
        self._running: dict[int, asyncio.Task[None]] = {}

    async def serve(
        self, batches: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[bytes, bytes]", heartbeats: bool = True
    ) -> None:
        write = partial(announce_and_write, context.write) if heartbeats else context.write
        writer = self._loop.create_task(self._write_buffer.drain_into(write))
        watched = [
            self._loop.create_task(work) for work in (self._read(batches), self._handlers.supervise(self._caller))
        ]
        if heartbeats:
            watched.append(self._loop.create_task(self._send_heartbeats()))
        try:
            done, _ = await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            tasks = [writer, *watched, *self._running.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def owes_replies(self) -> bool:
        starts_task = {call.name for call in self._handlers.calls() if call.starts_task}
        running = {task.get_name() for task in self._running.values()}
        return not self._write_buffer.is_written or bool(running & starts_task)

    async def _send_heartbeats(self) -> None:
        # A caller that sends no valid batch gets only its refusal.
        await self._called.wait()
        await send_heartbeats(self._write_buffer)

    async def _read(self, batches: AsyncIterator[bytes]) -> None:
        async for batch in batches:
            frames = Batch.FromString(batch).frames
            # Set before any handler starts, so that a client that has a reply has had its first heartbeat.
            self._called.set()
            for frame in frames:
                self._receive(frame)
            # Otherwise a caller that never reads its replies could fill memory with them.
            await self._write_buffer.wait_for_room()

    def _receive(self, frame: Frame) -> None:
        id, call = frame.id, frame.call
        if superseded := self._running.pop(id, None):
            superseded.cancel()
        if not call:
            return
        if call == PRESENT_TOKEN:
            self._caller.token = frame.body
        elif self._streams.draining:
            self._refuse(id, Moved("This host is stopping."))
        elif len(self._running) >= limits.CALLS_PER_STREAM:
            self._refuse(id, ResourceExhausted(f"A stream may have {limits.CALLS_PER_STREAM} calls open."))
        else:
            self._running[id] = self._loop.create_task(
                self._answer(id, frame), name=call, context=contextvars.Context()
            )

    async def _answer(self, id: int, frame: Frame) -> None:
        caller.set(self._caller)
        if frame.timeout > 0:
            deadline.set(self._loop.time() + frame.timeout)
        try:
            self._write_buffer.add(id, await self._handlers.answer(frame.call, frame.body))
        except CallError as error:
            self._refuse(id, error)
        self._running.pop(id, None)

    def _refuse(self, id: int, error: CallError) -> None:
        self._write_buffer.add(id, error.to_status().SerializeToString(), refusal=True)

"""The answering end of a stream."""

import asyncio
import contextvars
from collections.abc import AsyncIterator

import grpc
from google.protobuf.message import DecodeError

from perdure_protocol import limits
from perdure_protocol.endpoint import Caller, Handlers, caller, deadline
from perdure_protocol.errors import CallError, ResourceExhausted
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from perdure_protocol.stream.frames import PRESENT_TOKEN, Outbox, Service


def stream_service(service: Service, handlers: Handlers) -> grpc.GenericRpcHandler:
    async def exchange(batches: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        await context.send_initial_metadata(())
        try:
            await _Stream(handlers, caller_of(context)).serve(batches, context)
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "A message on the stream is not a Batch.")
        except CallError as error:
            await context.abort(error.code, error.message)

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
    def __init__(self, handlers: Handlers, who: Caller) -> None:
        self._handlers = handlers
        self._caller = who
        self._loop = asyncio.get_running_loop()
        self._outbox = Outbox()
        self._running: dict[int, asyncio.Task[None]] = {}

    async def serve(self, batches: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        writer = self._loop.create_task(self._outbox.drain_into(context.write))
        ends = [self._loop.create_task(work) for work in (self._read(batches), self._handlers.supervise(self._caller))]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            tasks = [writer, *ends, *self._running.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, batches: AsyncIterator[bytes]) -> None:
        async for batch in batches:
            for frame in Batch.FromString(batch).frames:
                self._receive(frame)

    def _receive(self, frame: Frame) -> None:
        id, call = frame.id, frame.call
        if withdrawn := self._running.pop(id, None):
            withdrawn.cancel()
        if not call:
            return
        if call == PRESENT_TOKEN:
            self._caller.token = frame.body
        elif len(self._running) >= limits.CALLS_PER_STREAM:
            self._refuse(id, ResourceExhausted(f"A stream may have {limits.CALLS_PER_STREAM} calls open."))
        else:
            self._running[id] = self._loop.create_task(self._answer(id, frame), context=contextvars.Context())

    async def _answer(self, id: int, frame: Frame) -> None:
        caller.set(self._caller)
        if frame.timeout > 0:
            deadline.set(self._loop.time() + frame.timeout)
        try:
            self._outbox.add(id, await self._handlers.answer(frame.call, frame.body))
        except CallError as error:
            self._refuse(id, error)
        self._running.pop(id, None)

    def _refuse(self, id: int, error: CallError) -> None:
        self._outbox.add(id, error.to_status().SerializeToString()).failed = True

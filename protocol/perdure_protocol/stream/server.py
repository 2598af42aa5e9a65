"""The answering end of a stream."""

import asyncio
import contextvars
from collections.abc import AsyncIterator

import grpc
from google.protobuf.message import DecodeError

from perdure_protocol import limits
from perdure_protocol.endpoint import Handlers, deadline
from perdure_protocol.errors import CallError, ResourceExhausted
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from perdure_protocol.stream.frames import Outbox, Service


def stream_service(service: Service, handlers: Handlers) -> grpc.GenericRpcHandler:
    async def exchange(batches: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        await context.send_initial_metadata(())
        try:
            await _Stream(handlers).serve(batches, context)
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "A message on the stream is not a Batch.")

    return grpc.method_handlers_generic_handler(
        f"perdure.v1.{service}", {"Exchange": grpc.stream_stream_rpc_method_handler(exchange)}
    )


class _Stream:
    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self._loop = asyncio.get_running_loop()
        self._outbox = Outbox()
        self._running: dict[int, asyncio.Task[None]] = {}

    async def serve(self, batches: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        writer = self._loop.create_task(self._outbox.drain_into(context.write))
        try:
            async for batch in batches:
                for frame in Batch.FromString(batch).frames:
                    self._receive(frame)
        finally:
            tasks = [writer, *self._running.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _receive(self, frame: Frame) -> None:
        id = frame.id
        if withdrawn := self._running.pop(id, None):
            withdrawn.cancel()
        if not frame.call:
            return
        if len(self._running) >= limits.CALLS_PER_STREAM:
            self._refuse(id, ResourceExhausted(f"A stream may have {limits.CALLS_PER_STREAM} calls open."))
        else:
            self._running[id] = self._loop.create_task(self._answer(id, frame), context=contextvars.Context())

    async def _answer(self, id: int, frame: Frame) -> None:
        if frame.timeout > 0:
            deadline.set(self._loop.time() + frame.timeout)
        try:
            self._outbox.add(id, await self._handlers.answer(frame.call, frame.body))
        except CallError as error:
            self._refuse(id, error)
        self._running.pop(id, None)

    def _refuse(self, id: int, error: CallError) -> None:
        self._outbox.add(id, error.to_status().SerializeToString()).failed = True

"""Sends the items that one attempt of an activity publishes."""

import asyncio
import contextvars
import threading
from collections.abc import Callable

from temporalio.api.common.v1 import Payload

from perdure.codecs.codec import CodecError
from perdure.failures import ApplicationError
from perdure.item_buffer import ItemBuffer
from perdure.worker.worker_context import WorkerContext
from perdure_protocol import calls
from perdure_protocol.errors import CallError, FailedPrecondition, InvalidArgument, NotFound
from perdure_protocol.limits import MIB, UNSENT_ITEM_BYTES
from perdure_protocol.proto.items_pb2 import PublishItemsRequest

_CALL_BYTES = MIB // 4


class Publisher:
    """An item is sent at once, or with all those that have gathered while the last call was in flight."""

    def __init__(self, context: WorkerContext, token: bytes, on_lost: Callable[[], None]) -> None:
        self._context = context
        self._token = token
        self._on_lost = on_lost
        self._published = 0
        self._sender: asyncio.Task[None] | None = None
        # The lock guards the rest, since a plain `def` publishes from a thread.
        self._lock = threading.Lock()
        self._unsent = ItemBuffer()
        self._is_sending = False
        self._refusal: CallError | None = None

    def add(self, stream: str, payload: Payload) -> None:
        with self._lock:
            if self._refusal:
                raise _refused(self._refusal)
            if self._unsent.size > UNSENT_ITEM_BYTES:
                message = f"The attempt has published {UNSENT_ITEM_BYTES // MIB} MiB that the server has yet to take."
                raise ApplicationError(message, type="StreamOverflow")
            self._unsent.add(stream, payload)
            if not self._is_sending:
                self._is_sending = True
                self._context.loop.call_soon_threadsafe(self._start_sending, context=contextvars.Context())

    async def flush(self) -> ApplicationError | None:
        """Waits until every item is durable. Returns the reason, if some were refused."""
        await self._start_sending()
        return _refused(self._refusal) if self._refusal else None

    def _start_sending(self) -> asyncio.Task[None]:
        if self._sender is None or self._sender.done():
            self._sender = self._context.background.spawn(self._send_all())
        return self._sender

    async def _send_all(self) -> None:
        while request := self._next_request():
            await self._send(request)

    def _next_request(self) -> PublishItemsRequest | None:
        with self._lock:
            if not self._unsent.size:
                self._is_sending = False
                return None
            namespace = self._context.connection.namespace
            request = PublishItemsRequest(namespace=namespace, task_token=self._token, published=self._published)
            self._published += self._unsent.move(request.batches, _CALL_BYTES)
            return request

    async def _send(self, request: PublishItemsRequest) -> None:
        try:
            await self._context.connection.call(calls.PUBLISH_ITEMS, request, "forever")
        except CallError as error:
            with self._lock:
                self._refusal, self._unsent = error, ItemBuffer()
            if isinstance(error, NotFound):
                self._on_lost()


def _refused(error: CallError) -> ApplicationError:
    past_a_limit = isinstance(error, InvalidArgument | FailedPrecondition) and not isinstance(error, CodecError)
    return ApplicationError(
        f"Its items were refused. {error.message}", type="StreamRefused", non_retryable=past_a_limit
    )

"""Keeps a worker's session alive while its event loop is blocked.

The session lasts while any Frontend has a KeepAlive call open for it. So that call is made a second time through
grpcio, whose own threads answer pings without the interpreter's lock. A dead or frozen process answers none.
"""

import asyncio
import logging
import math
from collections.abc import Callable

import grpc

from perdure_protocol.credentials import Dialer, Tls
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from perdure_protocol.stream.frames import PRESENT_TOKEN, exchange_path
from perdure_protocol.stream.keepalive import API_CLIENT, CONNECT_SECONDS
from perdure_protocol.util.backoff import Backoff

log = logging.getLogger(__name__)

# If the server cannot be reached at all, the first call fails sooner than this, and that cancels the second.
_WARN_AFTER_SECONDS = 3 * CONNECT_SECONDS
_CHANNEL_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),
    # Also how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", CONNECT_SECONDS * 1000),
    ("grpc.keepalive_time_ms", int(API_CLIENT.ping_timeout * 1000)),
    ("grpc.http2.ping_timeout_ms", int(API_CLIENT.ping_timeout * 1000)),
    ("grpc.http2.max_pings_without_data", 0),
)


class Standby:
    def __init__(self, address: str, tls: Tls | None, token: Callable[[], bytes]) -> None:
        self._address = address
        self._dialer = Dialer(tls, _CHANNEL_OPTIONS)
        self._token = token
        self._reached_at = -math.inf

    async def hold(self, call: str, body: bytes) -> None:
        """Keeps the call open until cancelled. Warns, once, if it keeps failing while the first call lasts."""
        now, backoff = asyncio.get_running_loop().time, Backoff(0.05, 1)
        self._reached_at = now()
        has_warned = False
        while True:
            self._dialer.reload()
            try:
                async with self._dialer.channel(self._address) as channel:
                    await self._hold_on(channel, Frame(id=1, call=call, body=body))
            except (grpc.aio.AioRpcError, grpc.aio.UsageError, asyncio.InvalidStateError) as error:
                if not has_warned and now() - self._reached_at >= _WARN_AFTER_SECONDS:
                    has_warned = True
                    log.warning(
                        "The second connection to %s keeps failing. Without it, this worker loses its tasks if its "
                        "event loop is blocked for long: %s",
                        self._address,
                        error.details() if isinstance(error, grpc.aio.AioRpcError) else error,
                    )
            await backoff.sleep()

    async def _hold_on(self, channel: grpc.aio.Channel, request: Frame) -> None:
        stream = channel.stream_stream(exchange_path("Frontend"), Batch.SerializeToString, Batch.FromString)()
        token = self._token()
        await stream.write(Batch(frames=[Frame(call=PRESENT_TOKEN, body=token), request]))
        # Heartbeats drive this loop.
        async for batch in stream:
            self._reached_at = asyncio.get_running_loop().time()
            if batch.frames:
                return
            if token != self._token():
                token = self._token()
                await stream.write(Batch(frames=[Frame(call=PRESENT_TOKEN, body=token)]))

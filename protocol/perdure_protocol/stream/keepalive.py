"""How each end of a stream notices that the other has gone silent.

HTTP/2 pings are answered outside the interpreter, so a blocked event loop is not taken for a dead process. But a ping
waits behind the data that a slow link has buffered. So only servers, whose links are fast, give each other's pings a
short timeout. The API's port gives them a long one, and its streams carry heartbeats, by which a client notices a
silent Frontend in time to keep its session.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable

from perdure_protocol.proto.stream_pb2 import Batch
from perdure_protocol.stream.frames import WriteBuffer

MAX_SILENCE_SECONDS = 4

_HEARTBEAT_SECONDS = 1
_TICK_SECONDS = 0.5
_LARGE_BATCH_BYTES = 50_000
_MIN_BYTES_PER_SECOND = 50_000


def _ping_options(ping_timeout_ms: int, tcp_timeout_ms: int) -> tuple[tuple[str, int], ...]:
    return (
        ("grpc.keepalive_time_ms", 1500),
        # Despite its name, gRPC uses this only as TCP_USER_TIMEOUT: how long sent data may go unacknowledged.
        ("grpc.keepalive_timeout_ms", tcp_timeout_ms),
        ("grpc.http2.ping_timeout_ms", ping_timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.http2.max_ping_strikes", 0),
    )


PEER_OPTIONS = _ping_options(ping_timeout_ms=2500, tcp_timeout_ms=2500)
API_CLIENT_OPTIONS = _ping_options(ping_timeout_ms=20_000, tcp_timeout_ms=20_000)
# A slow link still acknowledges packets, so TCP finds a worker whose machine has gone sooner than a ping may.
API_SERVER_OPTIONS = _ping_options(ping_timeout_ms=20_000, tcp_timeout_ms=5000)


async def send_heartbeats(write_buffer: WriteBuffer) -> None:
    # The first goes out even if replies are queued, since it starts the client's watchdog.
    write_buffer.add_heartbeat(MAX_SILENCE_SECONDS)
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        if write_buffer.is_written:
            write_buffer.add_heartbeat(MAX_SILENCE_SECONDS)


async def announce_and_write(write: Callable[[bytes], Awaitable[None]], batch: bytes) -> None:
    """No heartbeat can overtake a large batch, so a heartbeat sent first tells the client how long it may take."""
    if len(batch) > _LARGE_BATCH_BYTES:
        seconds = MAX_SILENCE_SECONDS + len(batch) / _MIN_BYTES_PER_SECOND
        await write(Batch(next_within=seconds).SerializeToString())
    await write(batch)


class HeartbeatWatchdog:
    """Expects nothing before the first heartbeat, since History, Matching and older Frontends send none."""

    def __init__(self) -> None:
        self._usual_wait = self._seconds_left = math.inf

    def received(self, batch: Batch) -> None:
        if batch.next_within:
            self._usual_wait = MAX_SILENCE_SECONDS
        self._seconds_left = batch.next_within or self._usual_wait

    async def until_expired(self) -> None:
        # Counted in ticks, so that time in which this event loop was blocked is not taken for silence.
        while self._seconds_left > 0:
            await asyncio.sleep(_TICK_SECONDS)
            self._seconds_left -= _TICK_SECONDS

"""How each end of a stream notices that the other has gone silent.

A ping waits behind the data that a slow link has buffered. So only servers, whose links are fast, give each other's
pings a short timeout. The API's port gives them a long one, and its streams carry heartbeats, by which a client
notices a silent Frontend in time to keep its session. A blocked event loop answers no pings, so a worker's session
also has a connection that needs no event loop: see `standby.py`.
"""

from perdure_protocol.proto.stream_pb2 import Batch
from perdure_protocol.transport.connection import Keepalive

PEER = Keepalive(ping_after=1.5, ping_timeout=2.5, tcp_timeout=2.5)
API_CLIENT = Keepalive(ping_after=1.5, ping_timeout=20, tcp_timeout=20)
# A slow link still acknowledges packets, so TCP finds a worker whose machine has gone sooner than a ping may.
API_SERVER = Keepalive(ping_after=1.5, ping_timeout=20, tcp_timeout=5)

# Well within the time for which a worker's session outlives its stream.
CONNECT_SECONDS = 4

HEARTBEAT_SECONDS = 1
MAX_SILENCE_SECONDS = 4

# No heartbeat can overtake a batch, so one that is larger than this follows a heartbeat that allows time for it.
LARGE_BATCH_BYTES = 50_000
_MIN_BYTES_PER_SECOND = 50_000


def heartbeat(next_batch_bytes: int = 0) -> bytes:
    return Batch(next_within=MAX_SILENCE_SECONDS + next_batch_bytes / _MIN_BYTES_PER_SECOND).SerializeToString()

"""How to reach etcd, and what its refusals mean."""

from urllib.parse import urlsplit

import grpc

from perdure_cluster.store import Compacted, GuardFailed, StoreFull, StoreUnavailable
from perdure_protocol.errors import CallError, InvalidArgument

CHANNEL_OPTIONS = (
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 50),
    ("grpc.max_reconnect_backoff_ms", 250),
    # Also how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 2000),
    # etcd hangs up on a client that pings more often than every 5 s.
    ("grpc.keepalive_time_ms", 6000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
)

# A member that is cut off from its leader then refuses at once, and ends its watches.
REQUIRE_LEADER = (("hasleader", "true"),)


def address_in(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname and parts.port and "@" not in parts.netloc:
            return parts.netloc
    except ValueError:
        pass
    raise InvalidArgument(f"The etcd endpoint {url!r} is not of the form http://HOST:PORT.")


def translate(error: grpc.aio.AioRpcError, address: str) -> CallError:
    details = error.details() or error.code().name
    message = f"etcd at {address}: {details}"
    if "database space exceeded" in details:
        return StoreFull(message)
    if "requested lease not found" in details:
        return GuardFailed(message)
    if "required revision has been compacted" in details:
        return Compacted(message)
    if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
        return InvalidArgument(message)
    return StoreUnavailable(message)

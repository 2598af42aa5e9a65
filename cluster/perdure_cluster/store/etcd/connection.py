"""Channel options and endpoints for etcd, and the translation of its errors."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from perdure_cluster.store.interface import Compacted, GuardFailed, StoreFull, StoreUnavailable
from perdure_protocol.credentials import Tls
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
    # A member that restarts may come back at another address. The default is 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 500),
    # etcd hangs up on a client that pings more often than every 5 s.
    ("grpc.keepalive_time_ms", 6000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
)

Metadata = tuple[tuple[str, str], ...]

# With this metadata, a member that has lost its leader fails calls at once and ends its watches.
REQUIRE_LEADER: Metadata = (("hasleader", "true"),)


@dataclass(frozen=True)
class Login:
    user: str
    password_file: Path


def parse_endpoint(url: str, tls: Tls | None) -> str:
    scheme = "https" if tls else "http"
    try:
        parts = urlsplit(url)
        if parts.scheme == scheme and parts.hostname and parts.port and "@" not in parts.netloc:
            return parts.netloc
    except ValueError:
        pass
    raise InvalidArgument(f"The etcd endpoint {url!r} is not of the form {scheme}://HOST:PORT.")


def is_auth_error(error: grpc.aio.AioRpcError) -> bool:
    """Whether etcd refused the request, without applying it, because the auth token is missing or stale."""
    reasons = ("invalid auth token", "user name is empty", "revision of auth store is old")
    return any(reason in (error.details() or "") for reason in reasons)


def translate_error(error: grpc.aio.AioRpcError, address: str) -> CallError:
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

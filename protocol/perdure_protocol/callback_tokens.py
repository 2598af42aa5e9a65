"""The tokens in completion callbacks. A callback goes to the operation that its token names, never to a URL."""

import base64
import hmac
from collections.abc import Sequence

from google.protobuf.message import DecodeError
from temporalio.api.common.v1 import Callback

from perdure_protocol import limits
from perdure_protocol.conversions import convert, serialize
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.nexus_pb2 import CallbackToken

# Temporal's name for a callback that stays within the installation.
CALLBACK_URL = "temporal://system"

_TOKEN_HEADER = "temporal-callback-token"
_MAX_CALLBACK_BYTES = 32 << 10


def signed_header(token: CallbackToken, key: bytes) -> dict[str, str]:
    signed = convert(token, CallbackToken, signature=_signature(token, key))
    return {_TOKEN_HEADER: base64.urlsafe_b64encode(serialize(signed)).decode()}


def is_genuine(token: CallbackToken, key: bytes) -> bool:
    return hmac.compare_digest(token.signature, _signature(token, key))


def token_of(callback: Callback) -> CallbackToken | None:
    """The token as the callback gives it, with its signature not yet checked."""
    if callback.nexus.url != CALLBACK_URL or callback.ByteSize() > _MAX_CALLBACK_BYTES:
        return None
    try:
        token = CallbackToken.FromString(base64.urlsafe_b64decode(header_value(callback, _TOKEN_HEADER)))
    except (ValueError, DecodeError):
        return None
    return token if token.namespace and token.workflow_id else None


def header_value(callback: Callback, name: str) -> str:
    """Nexus headers ignore case."""
    return next((value for key, value in sorted(callback.nexus.header.items()) if key.lower() == name), "")


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    """For all those of one workflow, or of one update."""
    if len(callbacks) > limits.PENDING_PER_KIND or sum(each.ByteSize() for each in callbacks) > limits.CALLBACK_BYTES:
        raise InvalidArgument(
            f"There may be {limits.PENDING_PER_KIND} completion callbacks, of {limits.CALLBACK_BYTES} bytes in all."
        )
    if not all(map(token_of, callbacks)):
        raise InvalidArgument(
            "A completion callback must be one that this server gave to a Nexus handler. Perdure calls no URLs."
        )


def _signature(token: CallbackToken, key: bytes) -> bytes:
    return hmac.digest(key, serialize(convert(token, CallbackToken, signature=b"")), "sha256")

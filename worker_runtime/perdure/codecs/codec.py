"""What a codec is, and how a payload that it could not decode is marked."""

from collections.abc import Sequence
from typing import Protocol

from temporalio.api.common.v1 import Payload

from perdure_protocol.errors import FailedPrecondition
from perdure_protocol.large_values import REFERENCE

ENCRYPTED = b"binary/encrypted"
# A metadata key that never leaves the process. Its value says why the payload is still as the server sent it.
UNDECODED = "perdure-undecoded"


class PayloadCodec(Protocol):
    """The methods of Temporal's `PayloadCodec`. A codec that encrypts says so with an attribute, `encrypts = True`."""

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]: ...

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]: ...


class CodecError(FailedPrecondition):
    """A payload could not be encoded or decoded, as when its key or its stored value is missing. It stalls a run."""


def encrypts(codec: PayloadCodec | None) -> bool:
    return getattr(codec, "encrypts", False) is True


def why_undecoded(payload: Payload) -> CodecError | None:
    if reason := payload.metadata.get(UNDECODED):
        return CodecError(f"The codec cannot decode a payload: {reason.decode(errors='replace')}")
    if payload.metadata.get("encoding") == ENCRYPTED:
        return CodecError("A payload is encrypted, and this process has no codec that decrypts it.")
    if payload.metadata.get("encoding") == REFERENCE:
        return CodecError("A value is in object storage, and this process has none. Set PERDURE_STORAGE.")
    return None

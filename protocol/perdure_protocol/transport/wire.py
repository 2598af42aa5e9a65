"""What gRPC adds to HTTP/2: a prefix on each message, a timeout in the headers, and a status in the trailers."""

import base64
import math
import re
import struct
import zlib
from collections.abc import Sequence
from urllib.parse import quote, unquote_to_bytes

from google.rpc.status_pb2 import Status

from perdure_protocol.errors import (
    CallError,
    Internal,
    InvalidArgument,
    ResourceExhausted,
    Unavailable,
    Unimplemented,
    from_status,
)

Headers = Sequence[tuple[bytes, bytes]]

CONTENT_TYPE = (b"content-type", b"application/grpc")
OK = ((b"grpc-status", b"0"),)

# Whether the message is compressed, and its length.
_PREFIX = struct.Struct(">BI")
_PREFIX_BYTES = _PREFIX.size
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
ACCEPT_ENCODING = (b"grpc-accept-encoding", b",".join([b"identity", *_WINDOW_BITS]))

_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_TIMEOUT_UNITS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}

# A trailer past the client's limit would turn the refusal into a broken stream.
_MAX_ERROR_TEXT_LENGTH = 2000
_MAX_STATUS_BYTES = 4000
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


def prefixed(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message)) + message


class MessageReader:
    """Splits the data of a stream into messages. One that is too large is refused at its prefix."""

    __slots__ = ("_encoding", "_max_bytes", "_missing_bytes", "_parts")

    def __init__(self, max_bytes: float, encoding: bytes) -> None:
        self._max_bytes = max_bytes
        self._encoding = encoding
        # The beginning of the next message, and how much more is needed before it is worth looking at again.
        self._parts = bytearray()
        self._missing_bytes = 0

    def feed(self, data: bytes) -> list[bytes]:
        if self._parts:
            self._parts += data
            self._missing_bytes -= len(data)
            if self._missing_bytes > 0:
                return []
            data = bytes(self._parts)
            self._parts.clear()
        messages = []
        start, available = 0, len(data)
        while start < available:
            end = start + _PREFIX_BYTES
            if end <= available:
                is_compressed, size = _PREFIX.unpack_from(data, start)
                if size > self._max_bytes:
                    raise self._too_large(size)
                end += size
            if end > available:
                self._parts += memoryview(data)[start:]
                self._missing_bytes = end - available
                break
            message = data[start + _PREFIX_BYTES : end]
            messages.append(self._decompress(message) if is_compressed else message)
            start = end
        return messages

    def _decompress(self, message: bytes) -> bytes:
        name = self._encoding[:100].decode(errors="replace") or "identity"
        if self._encoding not in _WINDOW_BITS:
            raise Unimplemented(f"A message is compressed as {name!r}, and not as gzip or deflate.")
        inflater = zlib.decompressobj(_WINDOW_BITS[self._encoding])
        try:
            message = inflater.decompress(message, int(self._max_bytes) + 1)
        except zlib.error as error:
            raise InvalidArgument(f"A message is not valid {name}: {error}") from None
        if len(message) > self._max_bytes:
            raise self._too_large(f"more than {self._max_bytes}")
        if not inflater.eof:
            raise InvalidArgument(f"A message is not valid {name}: it is cut short.")
        return message

    def _too_large(self, size: object) -> CallError:
        # Temporal's SDKs stop retrying only on these words.
        return ResourceExhausted(f"grpc: received message larger than max ({size} vs. {self._max_bytes})")


def timeout_header(seconds: float) -> tuple[bytes, bytes]:
    return b"grpc-timeout", b"%dm" % math.ceil(seconds * 1000)


def parse_timeout(value: bytes) -> float:
    if match := _TIMEOUT.fullmatch(value):
        return int(match[1]) * _TIMEOUT_UNITS[match[2]]
    raise Internal(f"The header grpc-timeout is malformed: {value[:100]!r}")


def error_trailers(error: CallError) -> Headers:
    status = error.to_status()
    # The text is percent-encoded, so one character may take twelve bytes.
    message = status.message[:_MAX_ERROR_TEXT_LENGTH]
    while len(text := quote(message, _UNESCAPED)) > _MAX_ERROR_TEXT_LENGTH:
        message = message[: len(message) * 3 // 4]
    status.message = message
    if status.ByteSize() > _MAX_STATUS_BYTES:
        for detail in status.details:
            detail.value = b""
    return (
        (b"grpc-status", b"%d" % status.code),
        # HTTP/2 forbids white space at either end of a value.
        (b"grpc-message", text.strip().encode()),
        (b"grpc-status-details-bin", base64.b64encode(status.SerializeToString()).rstrip(b"=")),
    )


def error_in(headers: dict[bytes, bytes], is_last: bool) -> CallError | None:
    """The failure that a response's headers or trailers report, if any."""
    code = headers.get(b"grpc-status")
    if code is None:
        http_status = headers.get(b":status", b"200").decode(errors="replace")
        if http_status != "200":
            return Unavailable(f"the answer has HTTP status {http_status}")
        return Unavailable("the answer has no gRPC status") if is_last else None
    if code == b"0":
        return None
    message = unquote_to_bytes(headers.get(b"grpc-message", b"")).decode(errors="replace")
    if not (code.isdigit() and len(code) <= 2):
        return CallError(message)
    return from_status(Status(code=int(code), message=message or f"gRPC status {int(code)}"))

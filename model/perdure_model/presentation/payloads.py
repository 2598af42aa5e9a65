"""Decodes payloads, and formats payloads and failures as text."""

import json
from collections.abc import Iterator
from typing import Any

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.failure.v1 import Failure

from perdure_protocol.large_values import REFERENCE, stored_bytes

_JSON = (b"json/plain", b"json/protobuf")


def decode_payloads(payloads: Payloads) -> Any:
    """One value, or a list of several. Raises ValueError if they are not JSON."""
    values = []
    for payload in payloads.payloads:
        encoding = payload.metadata.get("encoding", b"")
        if encoding == REFERENCE:
            raise ValueError(f"it is {stored_bytes(payload)} bytes, in object storage")
        if encoding not in (b"binary/null", *_JSON):
            raise ValueError(f"its encoding is {encoding.decode(errors='replace'):.50}, not JSON")
        values.append(json.loads(payload.data) if encoding in _JSON else None)
    return values[0] if len(values) == 1 else values or None


def json_payload(text: str) -> Payload:
    """The text is sent as it was typed, so that no number loses digits. Raises ValueError unless it is JSON."""
    try:
        if json.loads(text, parse_constant=_refuse) is None:
            return Payload(metadata={"encoding": b"binary/null"})
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return Payload(metadata={"encoding": b"json/plain"}, data=text.strip().encode())


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")


def format_payloads(payloads: Payloads, limit: int) -> str:
    """Truncates to `limit` characters, at a cost that does not grow with the payloads."""
    return shorten(", ".join(format_payload(payload, limit) for payload in payloads.payloads[:limit]), limit)


def format_payload(payload: Payload, limit: int) -> str:
    encoding, data = payload.metadata.get("encoding", b""), payload.data
    if encoding in _JSON:
        return shorten(data[: 4 * limit + 4].decode(errors="replace"), limit)
    if encoding == REFERENCE:
        return f"<{stored_bytes(payload)} bytes in object storage>"
    return "null" if encoding == b"binary/null" else f"<{len(data)} bytes of {encoding[:50].decode(errors='replace')}>"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def failure_chain(failure: Failure) -> Iterator[Failure]:
    yield failure
    while failure.HasField("cause"):
        failure = failure.cause
        yield failure


def failure_message(failure: Failure) -> str:
    """The messages from the outermost to the cause, without those that the one before already quotes."""
    text = ""
    for each in failure_chain(failure):
        # An activity's failure only introduces its cause.
        is_late = each.HasField("activity_failure_info") and text and each.cause.message in text
        if not is_late and each.message not in text:
            text = f"{text.rstrip('.')}: {each.message}" if text else each.message
    return text or failure.application_failure_info.type


def stack_trace(failure: Failure, of_definition: bool = False) -> str:
    """The innermost stack trace. A definition's outermost failure is skipped: its trace is only the interpreter's."""
    traced = list(failure_chain(failure))[1 if of_definition else 0 :]
    return next((each.stack_trace for each in reversed(traced) if each.stack_trace), "")

"""Applies a codec to all the payloads and failures of a message, in place."""

import json
from collections.abc import Iterable, Sequence

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.enums.v1 import EventType
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent

from perdure.codecs.codec import UNDECODED, CodecError, PayloadCodec, why_undecoded
from perdure.codecs.fields import parts_of
from perdure_protocol.large_values import is_reference

# What Temporal's SDKs put in place of the message.
ENCODED_FAILURE = "Encoded failure"

# Workflow code never sees these events, which may come from a worker that had the wrong keys.
_UNSEEN_EVENTS = (EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED, EventType.EVENT_TYPE_ACTIVITY_TASK_STARTED)


async def encode_message(codec: PayloadCodec, message: Message) -> None:
    """Raises CodecError."""
    for part in parts_of(message):
        if isinstance(part, Failure):
            _hide_text(part)
            continue
        if _is_stored(part):
            continue
        payloads = _payloads_in(part)
        if not any(UNDECODED in payload.metadata for payload in payloads):
            _replace(part, await encoded(codec, part))
            continue
        for payload in payloads:
            # A marked payload is being sent back as it came, and so is encoded already. Its neighbours may be new.
            if UNDECODED in payload.metadata:
                del payload.metadata[UNDECODED]
            else:
                _replace(payload, await encoded(codec, payload))


async def decode_message(codec: PayloadCodec, message: Message) -> None:
    """A payload that cannot be decoded is marked, and raises only when it is read. The rest stays usable."""
    for part in parts_of(message):
        if isinstance(part, Failure):
            _restore_text(part)
            continue
        if _is_stored(part):
            continue
        payloads = _payloads_in(part)
        try:
            _replace(part, await _decoded(codec, payloads))
        except Exception as error:
            for payload in payloads:
                payload.metadata[UNDECODED] = _reason(error).encode(errors="replace")


async def encoded(codec: PayloadCodec, part: Payload | Payloads) -> Payloads:
    """Raises CodecError."""
    try:
        return _copied(await codec.encode(_payloads_in(part)))
    except Exception as error:
        raise CodecError(f"The codec cannot encode a payload: {_reason(error)}") from None


async def decoded(codec: PayloadCodec, part: Payloads) -> Payloads:
    """Raises CodecError."""
    try:
        return await _decoded(codec, _payloads_in(part))
    except Exception as error:
        raise CodecError(f"The codec cannot decode a payload: {_reason(error)}") from None


def check_decoded(events: Iterable[HistoryEvent]) -> None:
    """Raises CodecError, so that workflow code never acts on a part of its history."""
    mark = UNDECODED.encode()
    for event in events:
        # Searching the bytes is much faster than visiting the fields.
        if mark in event.SerializeToString() and event.event_type not in _UNSEEN_EVENTS:
            for part in parts_of(event):
                if not isinstance(part, Failure) and (error := why_undecoded(_payloads_in(part)[0])):
                    raise error


async def _decoded(codec: PayloadCodec, payloads: list[Payload]) -> Payloads:
    result = _copied(await codec.decode(payloads))
    if is_reference(result):
        # The server keeps references inside their namespace, so it must be able to see them.
        raise CodecError("It hides a reference to a stored value.")
    return result


def _is_stored(part: Payload | Payloads) -> bool:
    """The codec gets the value itself, as that is stored and loaded."""
    return isinstance(part, Payloads) and is_reference(part)


def _payloads_in(part: Payload | Payloads) -> list[Payload]:
    return [part] if isinstance(part, Payload) else part.payloads[:]


def _copied(payloads: Sequence[Payload]) -> Payloads:
    """A codec may return the very payloads that it was given, which are about to be replaced."""
    if not payloads:
        raise ValueError("it returned no payloads")
    return Payloads(payloads=payloads)


def _replace(part: Payload | Payloads, new: Payloads) -> None:
    if isinstance(part, Payload):
        part.CopyFrom(new.payloads[0])
    else:
        part.CopyFrom(new)


def _hide_text(failure: Failure) -> None:
    """Moves the message and the traceback into a payload, as Temporal's `encode_common_attributes` does."""
    # A codec's own error stays readable, since its reader may have other keys than its writer.
    if failure.HasField("encoded_attributes") or failure.application_failure_info.type == CodecError.__name__:
        return
    text = json.dumps({"message": failure.message, "stack_trace": failure.stack_trace}, ensure_ascii=False)
    failure.encoded_attributes.CopyFrom(Payload(metadata={"encoding": b"json/plain"}, data=text.encode()))
    failure.message, failure.stack_trace = ENCODED_FAILURE, ""


def _restore_text(failure: Failure) -> None:
    payload = failure.encoded_attributes
    if payload.metadata.get("encoding") != b"json/plain":
        return
    try:
        text = json.loads(payload.data)
        failure.message, failure.stack_trace = text["message"], text.get("stack_trace", "")
    except (ValueError, TypeError, KeyError, RecursionError):
        # Another SDK's failure converter may keep anything there.
        return
    failure.ClearField("encoded_attributes")


def _reason(error: Exception) -> str:
    return (error.message if isinstance(error, CodecError) else f"{type(error).__name__}: {error}")[:1000]

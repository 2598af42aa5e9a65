"""Finds the payloads and failures in any message, by its descriptor, so that a new field is covered too."""

import functools
from collections.abc import Iterator
from typing import Any

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import Message
from temporalio.api.common.v1 import Header, Memo, Payload, Payloads, SearchAttributes
from temporalio.api.failure.v1 import Failure
from temporalio.api.update import v1 as update

from perdure_protocol import names
from perdure_protocol.calls.schedules import CONDITION_MEMO, RESOURCE_MEMO
from perdure_protocol.proto.items_pb2 import ItemBatch
from perdure_protocol.signal_backlog import BACKLOG_HEADER

Part = Payload | Payloads | Failure

# The server reads these headers and memos. Temporal's SDKs read the trace's header without their codec.
_IN_THE_CLEAR = frozenset(
    [names.DEFINITION_HEADER, names.NAMESPACE_HEADER, names.TRACE_HEADER, BACKLOG_HEADER, CONDITION_MEMO, RESOURCE_MEMO]
)
_PACKED: dict[str, type[Message]] = {
    kind.DESCRIPTOR.full_name: kind for kind in (update.Request, update.Acceptance, update.Rejection, update.Response)
}


def parts_of(message: Message) -> Iterator[Part]:
    """Yields what a codec takes in one call, for the caller to change in place.

    A failure comes twice: before its payloads, and after them.
    """
    if isinstance(message, Payload):
        yield message
    elif isinstance(message, Payloads):
        if message.payloads:
            yield message
    elif isinstance(message, Header | Memo):
        # In a memo, a null tells the server to remove the key.
        fields = message.fields.items()
        yield from (payload for name, payload in fields if name not in _IN_THE_CLEAR and not _is_null(payload))
    elif isinstance(message, Packed):
        if kind := _PACKED.get(message.TypeName()):
            body = kind.FromString(message.value)
            yield from parts_of(body)
            message.value = body.SerializeToString()
    elif isinstance(message, Failure):
        yield message
        yield from _parts_in_fields(message)
        yield message
    else:
        yield from _parts_in_fields(message)


def _parts_in_fields(message: Message) -> Iterator[Part]:
    for field, value in message.ListFields():
        kind: Any = field.message_type
        if kind is None or not may_hold_payloads(kind):
            continue
        if kind.GetOptions().map_entry:
            children = value.values()
        elif not isinstance(value, Message):
            children = value
        elif isinstance(value, Payloads) and isinstance(message, ItemBatch):
            # The server counts and splits a stream's items, so a codec must not get the chance to merge them.
            children = value.payloads
        else:
            children = (value,)
        for child in children:
            yield from parts_of(child)


@functools.cache
def may_hold_payloads(descriptor: Any) -> bool:
    """Search attributes do not count, since the server indexes them."""
    seen, pending = {SearchAttributes.DESCRIPTOR}, [descriptor]
    for each in pending:
        if each not in seen:
            seen.add(each)
            pending += [field.message_type for field in each.fields if field.message_type]
    return Payload.DESCRIPTOR in seen or Packed.DESCRIPTOR in seen


def _is_null(payload: Payload) -> bool:
    return not payload.data and payload.metadata.get("encoding") == b"binary/null"

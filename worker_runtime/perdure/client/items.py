"""Reads a workflow's streams."""

from collections.abc import AsyncIterator
from typing import Any

from perdure.client.connection import NamespaceConnection
from perdure.payloads import Codec
from perdure.streams import Item, Retry
from perdure_protocol import calls
from perdure_protocol.proto.items_pb2 import ReadItemsRequest


async def read_items(
    connection: NamespaceConnection, request: ReadItemsRequest, codec: Codec
) -> AsyncIterator[Item[Any] | Retry]:
    """The next page is asked for only once the last has been consumed, so a slow reader costs the server nothing."""
    while True:
        reply = await connection.call(calls.READ_ITEMS, request, "forever" if request.follow else None)
        for batch in reply.batches:
            stream, activity_id = batch.stream, batch.activity_id or None
            if batch.HasField("retried_since"):
                yield Retry(batch.offset, stream or None, activity_id, batch.retried_since)
            skipped = max(request.cursor.offset - batch.offset, 0)
            for offset, payload in enumerate(batch.values.payloads[skipped:], batch.offset + skipped):
                yield Item(codec.decode(payload), offset, stream, activity_id)
        if not reply.HasField("cursor"):
            return
        request.run_id = reply.run_id
        request.cursor.CopyFrom(reply.cursor)

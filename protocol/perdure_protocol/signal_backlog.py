"""The header through which a run finds the unread signals that earlier runs left behind."""

from google.protobuf.message import DecodeError
from temporalio.api.common.v1 import Header

from perdure_protocol.proto.backlog_pb2 import SignalBacklog, SignalRange

BACKLOG_HEADER = "perdure-signal-backlog"


def read_backlog(header: Header) -> list[SignalRange]:
    if BACKLOG_HEADER not in header.fields:
        return []
    try:
        return list(SignalBacklog.FromString(header.fields[BACKLOG_HEADER].data).ranges)
    except DecodeError:
        # Any worker can set a header, and that must not make the run unreadable.
        return []


def write_backlog(ranges: list[SignalRange], header: Header) -> None:
    payload = header.fields[BACKLOG_HEADER]
    payload.metadata["encoding"] = b"binary/plain"
    payload.data = SignalBacklog(ranges=ranges).SerializeToString()

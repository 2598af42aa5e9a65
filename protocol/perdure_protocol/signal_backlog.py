"""The header through which a run finds the unread signals that earlier runs left behind."""

from google.protobuf.message import DecodeError
from temporalio.api.common.v1 import Header, Payloads
from temporalio.api.history.v1 import MarkerRecordedEventAttributes

from perdure_protocol.proto.backlog_pb2 import SignalBacklog, SignalRange

BACKLOG_HEADER = "perdure-signal-backlog"
# Records the signals of the backlog that one workflow task read. Its details are "name", and "0", "1" and so on.
SIGNALS_MARKER = "perdure-signals"

# So that a backlog of empty signals has a size too.
_OVERHEAD_BYTES = 32
_MAX_INT64 = (1 << 63) - 1


def read_backlog(header: Header) -> list[SignalRange]:
    if BACKLOG_HEADER not in header.fields:
        return []
    try:
        return list(SignalBacklog.FromString(header.fields[BACKLOG_HEADER].data).ranges)
    except DecodeError:
        # Any worker can set a header, and that must not make the run unreadable.
        return []


def backlog_bytes(header: Header) -> int:
    return min(sum(max(each.bytes, 0) for each in read_backlog(header)), _MAX_INT64)


def bytes_read_by(marker: MarkerRecordedEventAttributes) -> int:
    return sum(signal_bytes(payloads) for key, payloads in marker.details.items() if key != "name")


def signal_bytes(payloads: Payloads) -> int:
    return payloads.ByteSize() + _OVERHEAD_BYTES


def write_backlog(ranges: list[SignalRange], header: Header) -> None:
    payload = header.fields[BACKLOG_HEADER]
    payload.metadata["encoding"] = b"binary/plain"
    payload.data = SignalBacklog(ranges=ranges).SerializeToString()

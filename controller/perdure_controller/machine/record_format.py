"""A record, which is what one commit adds to one run, and its bytes.

A record is stored as MessagePack, inside the protobuf envelope that carries its signature. Its classes are stored as
arrays, so a field may only be added at the end, with a default. Times are nanoseconds since the epoch.
"""

from typing import TypeVar

import msgspec
from google.protobuf.message import DecodeError, Message
from msgspec import field
from msgspec.structs import astuple
from temporalio.api.history.v1 import History, HistoryEvent

from perdure_controller.machine import facts
from perdure_controller.machine.facts import Compact, Events, Fact, UnreadableRecord
from perdure_protocol.conversions import serialize
from perdure_protocol.proto.items_pb2 import ItemBatch
from perdure_protocol.proto.records_pb2 import Envelope, Inheritance, Progress, Signature, Snapshot

__all__ = [
    "ActivityProgress",
    "OperationProgress",
    "Record",
    "StoredItems",
    "UnreadableRecord",
    "WorkflowTask",
    "decode",
    "encode",
]

Kind = TypeVar("Kind", bound=Compact)

# No fact is smaller than its event by more than this.
_RENDERING_BYTES = 24
_ITEMS_FRAMING_BYTES = 16


class WorkflowTask(Compact):
    scheduled_event_id: int
    attempt: int = 1
    scheduled_at: int = 0
    # Unchanged along a chain of empty heartbeats.
    first_scheduled_at: int = 0
    sticky_queue: str = ""
    started_event_id: int = 0
    started_at: int = 0
    session: str = ""
    backing_off: bool = False
    # The events of a retry, or of a task that only carries updates. They join the history unless it is discarded.
    transient_events: list[HistoryEvent] = field(default_factory=list)


class ActivityControl(Compact):
    """What callers have done to a pending activity. Like its attempts, this adds no events."""

    # The serialized options that replace those of the scheduled event.
    options: bytes | None = None
    paused_by: str = ""
    pause_reason: str = ""
    # These three are about the running attempt, and last until it ends.
    reset: bool = False
    reset_heartbeat: bool = False
    # The start-to-close timeout that its worker enforces, if the option has changed since it started.
    worker_timeout: int = 0
    # Digests of the latest request ids, so that a late copy of one does not undo a newer request.
    requests: list[bytes] = field(default_factory=list)


class ActivityProgress(Compact):
    """What an activity's attempts have done. They add no events until the activity closes."""

    scheduled_event_id: int
    first_scheduled_at: int
    scheduled_at: int
    attempt: int = 1
    started_at: int = 0
    identity: str = ""
    session: str = ""
    backing_off: bool = False
    heartbeat_at: int = 0
    # A serialized Payloads, and a serialized Failure.
    heartbeat_details: bytes | None = None
    last_failure: bytes | None = None
    failed_at: int = 0
    cancel_requested_event_id: int = 0
    # How many items the present attempt has published, and the offset at which it began on each stream.
    published_items: int = 0
    streams: dict[str, int] = field(default_factory=dict)
    paused_at: int = 0
    control: ActivityControl | None = None


class OperationProgress(Compact):
    """The attempts at a Nexus operation's present task, which asks its handler to start it or to cancel it."""

    # When the operation's timeouts began.
    first_scheduled_at: int
    scheduled_at: int
    attempt: int = 1
    # Where the endpoint led at `routed_at`. Empty until the attempt is due.
    namespace: str = ""
    task_queue: str = ""
    routed_at: int = 0
    started_at: int = 0
    # A serialized Failure.
    last_failure: bytes | None = None
    failed_at: int = 0


class StoredItems(Compact):
    """Consecutive items of one stream, or the mark of a retry. `ItemBatch` describes the fields."""

    offset: int
    count: int
    stream: str
    activity_id: str = ""
    # A serialized Payloads.
    values: bytes = b""
    retried_since: int | None = None

    @property
    def end_offset(self) -> int:
        return self.offset + self.count

    @property
    def size(self) -> int:
        return len(self.values) + len(self.stream) + len(self.activity_id) + _ITEMS_FRAMING_BYTES

    def fill(self, batch: ItemBatch) -> None:
        batch.offset, batch.stream, batch.activity_id = self.offset, self.stream, self.activity_id
        batch.values.MergeFromString(self.values)
        if self.retried_since is not None:
            batch.retried_since = self.retried_since


class Record(Compact):
    """A run's state is its records applied in order, from the last snapshot."""

    first_event_id: int = 0
    facts: list[Fact] = field(default_factory=list)
    version: int = 0
    # The next four are the run's values as the record ends.
    transitions: int = 0
    changed_at: int = 0
    previous_started_event_id: int = 0
    task: WorkflowTask | None = None
    # The activities that changed.
    activities: list[ActivityProgress] = field(default_factory=list)
    # The serialized Progress, unless it is unchanged.
    progress: bytes | None = None
    inheritance: Inheritance | None = None
    # Events that arrived during a workflow task and have no id yet.
    buffered: list[HistoryEvent] = field(default_factory=list)
    # The earlier buffered events are now among the facts.
    buffer_flushed: bool = False
    # The keys of outbox entries that need no more sending: an event id, negated for a child's parent-close policy.
    delivered: list[int] = field(default_factory=list)
    # If set, this record replaces all earlier ones, and `kept` has the facts that the state still needs, by event id.
    snapshot: Snapshot | None = None
    kept: dict[int, Fact] = field(default_factory=dict)
    # Items of streams. With events, all since the last record with events; otherwise only the new ones.
    items: list[StoredItems] = field(default_factory=list)
    # The Nexus operations that changed, by the id of their scheduled event.
    operations: dict[int, OperationProgress] | None = None
    # The last two are set by `decode`, and are not encoded. A new field goes before them.
    signature: Signature | None = None
    is_format_1: bool = False

    @property
    def has_events(self) -> bool:
        return bool(self.facts)

    @property
    def next_event_id(self) -> int:
        return self.first_event_id + len(self.facts)

    @property
    def marks_purge(self) -> bool:
        try:
            return Progress.FromString(self.progress or b"").HasField("purge")
        except DecodeError:
            return False

    def history_bytes(self, stored_bytes: int) -> int:
        """What the record adds to the size of the history, which is never less than the size of its events."""
        if self.is_format_1 or not self.facts:
            return stored_bytes if self.facts else 0
        return stored_bytes + len(self.facts) * _RENDERING_BYTES

    def events(self) -> Events:
        events = History().events
        self.render(events, self.first_event_id, self.next_event_id)
        return events

    def render(self, into: Events, first: int, end: int) -> None:
        """Adds those of the record's events whose ids are from `first` up to `end`."""
        own = self.first_event_id
        first = max(first, own)
        facts.render(self.facts[first - own : max(end - own, 0)], first, into)


def _parse(kind: type[Message], value: bytes) -> Message:
    return kind.FromString(value)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=serialize)
_DECODER = msgspec.msgpack.Decoder(Record, dec_hook=_parse)


def encode(record: Record) -> bytes:
    return Envelope(record=_ENCODER.encode(astuple(record)[:-2])).SerializeToString()


def decode(body: bytes) -> Record:
    """Raises UnreadableRecord."""
    try:
        envelope = Envelope.FromString(body)
        encoded = envelope.record
        record = _DECODER.decode(encoded) if encoded else _from_format_1(envelope)
    except (DecodeError, msgspec.DecodeError, UnicodeDecodeError):
        raise UnreadableRecord from None
    record.signature = envelope.signature if envelope.HasField("signature") else None
    return record


def _from_format_1(stored: Envelope) -> Record:
    progress = stored.progress
    record = Record(
        version=stored.version,
        transitions=progress.format_1_transitions,
        changed_at=progress.format_1_time,
        previous_started_event_id=progress.format_1_previous_started_event_id,
        task=_with_fields_of(stored.workflow_task, WorkflowTask) if stored.HasField("workflow_task") else None,
        activities=[_with_fields_of(each, ActivityProgress) for each in stored.activities],
        inheritance=stored.inheritance if stored.HasField("inheritance") else None,
        buffered=list(stored.buffered),
        buffer_flushed=stored.buffer_flushed,
        delivered=list(stored.delivered),
        is_format_1=True,
    )
    progress.format_1_transitions = progress.format_1_time = progress.format_1_previous_started_event_id = 0
    record.progress = serialize(progress)
    if stored.HasField("snapshot"):
        record.snapshot = stored.snapshot
        record.kept = {event.event_id: facts.from_event(event) for event in stored.events}
    elif stored.events:
        record.first_event_id = stored.events[0].event_id
        record.facts = [facts.from_event(event) for event in stored.events]
    return record


def _with_fields_of(stored: Message, kind: type[Kind]) -> Kind:
    values = {}
    for each in stored.DESCRIPTOR.fields:
        value = getattr(stored, each.name)
        if each.is_repeated:
            value = list(value)
        elif each.message_type:
            value = serialize(value) if stored.HasField(each.name) else None
        values[each.name] = value
    return kind(**values)

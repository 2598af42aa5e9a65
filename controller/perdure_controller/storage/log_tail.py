"""Reads what is left of a commit log, and turns it into the writes that put each run in its own keys."""

from collections import defaultdict

import zstandard
from google.protobuf.message import DecodeError

from perdure_cluster.keys import ROOT, encode_segment
from perdure_cluster.store.interface import Guard, prefix_range
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.storage.layout import RunKeys, WorkflowKeys, parse_run_name
from perdure_controller.storage.values import FinishedRecord, WriteSet
from perdure_protocol.errors import FailedPrecondition
from perdure_protocol.proto.log_pb2 import LogEntry, LoggedRecord
from perdure_protocol.tuning import Tuning

LOGS = ROOT + b"logs/"

# The records of a batch are much alike, and etcd keeps its latest transactions in memory.
_COMPRESSED_FROM_BYTES = 4096
_COMPRESSOR = zstandard.ZstdCompressor(level=-1)


def log_prefix(host_id: str) -> bytes:
    return LOGS + encode_segment(host_id) + b"/"


def as_stored(entry: bytes) -> bytes:
    """Takes a serialized LogEntry, and gives one that stands for it."""
    if len(entry) < _COMPRESSED_FROM_BYTES:
        return entry
    return LogEntry(compressed=_COMPRESSOR.compress(entry)).SerializeToString()


def parse_entry(value: bytes) -> LogEntry:
    entry = LogEntry.FromString(value)
    return LogEntry.FromString(zstandard.decompress(entry.compressed)) if entry.compressed else entry


class LogTail:
    """The records of one host's log that no checkpoint has stored."""

    def __init__(self) -> None:
        # By the run's path, in order.
        self.records: dict[bytes, list[LoggedRecord]] = defaultdict(list)
        # Holds for as long as the log has not been deleted. Empty if it has been already.
        self.guards: list[Guard] = []

    @classmethod
    async def read(cls, reader: BatchedReader, host_id: str) -> "LogTail":
        tail = cls()
        async for items in reader.scan(prefix_range(log_prefix(host_id))):
            tail.guards = tail.guards or [Guard(items[0].key, items[0].revision)]
            for item in items:
                try:
                    tail._add(parse_entry(item.value))
                except (DecodeError, zstandard.ZstdError):
                    raise FailedPrecondition(
                        f"The log entry {item.key.decode()} cannot be read. "
                        "Restore a backup, or delete that key and lose the commit that it held."
                    ) from None
        return tail

    def writes(self, run_path: bytes, tuning: Tuning) -> WriteSet:
        """Leaves the run in the active index. Its other index entries and its summary follow once it is loaded."""
        namespace, workflow_id, run_id = parse_run_name(b"/" + run_path)
        workflow = WorkflowKeys(tuning.shard_of(namespace, workflow_id), namespace, workflow_id)
        keys, records = RunKeys(workflow, run_id), self.records[run_path]
        writes = WriteSet("", False, tuning)
        writes.put(keys.active, b"")
        writes.put_records(keys, [FinishedRecord(each.version, each.last_event_id, each.body) for each in records])
        if records[-1].tip:
            writes.put(keys.tip, records[-1].tip)
        if current_executions := [each.current_execution for each in records if each.current_execution]:
            writes.put(workflow.current_execution, current_executions[-1])
        return writes

    def _add(self, entry: LogEntry) -> None:
        for run_path in entry.checkpointed:
            self.records.pop(run_path, None)
        for record in entry.records:
            self.records[record.run].append(record)

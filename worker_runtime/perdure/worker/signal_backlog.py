"""Loads the unread signals that a run's predecessors hold, so that its code can read them without waiting."""

from collections import OrderedDict

from temporalio.api.common.v1 import Payloads, WorkflowExecution

from perdure.client.connection import NamespaceConnection
from perdure.client.handle import read_history
from perdure.codecs.transcoding import check_decoded
from perdure.large_values.store import ValueStore
from perdure.replay.mailboxes import Mailboxes, Source, source_in
from perdure_protocol.errors import NotFound
from perdure_protocol.large_values import REFERENCE
from perdure_protocol.limits import HISTORY_BYTES
from perdure_protocol.proto.backlog_pb2 import SignalRange

# One backlog is read by run after run, so the worker keeps the latest, up to the size of the largest.
_MAX_CACHED_BYTES = HISTORY_BYTES


class BacklogLoader:
    def __init__(self, connection: NamespaceConnection) -> None:
        self._connection = connection
        self._cached: OrderedDict[str, tuple[Source, int]] = OrderedDict()
        self._cached_bytes = 0

    async def load(self, mailboxes: Mailboxes) -> None:
        ranges = mailboxes.ranges()
        for each in ranges:
            if each.run_id not in mailboxes.sources:
                execution = WorkflowExecution(workflow_id=each.workflow_id, run_id=each.run_id)
                source = await self._source(execution)
                if values := self._connection.values:
                    source = await _with_values(values, source, [one for one in ranges if one.run_id == each.run_id])
                mailboxes.sources[each.run_id] = source

    async def _source(self, execution: WorkflowExecution) -> Source:
        run_id = execution.run_id
        if run_id in self._cached:
            self._cached.move_to_end(run_id)
            return self._cached[run_id][0]
        try:
            events = await read_history(self._connection, execution)
        except NotFound:
            return {}
        if self._connection.codec is not None:
            # A signal that stayed encoded would be cached, or copied into the next run, and never be decoded.
            check_decoded(events)
        source = source_in(events)
        if run_id not in self._cached:
            size = sum(len(signal) for signals in source.values() for signal in signals)
            self._cached[run_id] = source, size
            self._cached_bytes += size
        while self._cached_bytes > _MAX_CACHED_BYTES and len(self._cached) > 1:
            _, (_, size) = self._cached.popitem(last=False)
            self._cached_bytes -= size
        return source


async def _with_values(values: ValueStore, source: Source, unread: list[SignalRange]) -> Source:
    """Loads only the stored signals that are unread, and into a copy, so that the cache stays small."""
    loaded = {name: list(signals) for name, signals in source.items()}
    for each in unread:
        signals = loaded.get(each.signal_name, [])
        for index in range(len(signals))[each.first : each.first + each.count]:
            if REFERENCE in signals[index]:
                signals[index] = (await values.load(Payloads.FromString(signals[index]))).SerializeToString()
    return loaded

"""Loads the unread signals that a run's predecessors hold, so that its code can read them without waiting."""

from collections import OrderedDict

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType

from perdure.client.connection import NamespaceConnection
from perdure.client.handle import read_history
from perdure.codecs.transcoding import check_decoded
from perdure.replay.mailboxes import Mailboxes, Source, source_in
from perdure_protocol.errors import NotFound
from perdure_protocol.limits import HISTORY_BYTES

# One backlog is read by run after run, so the worker keeps the latest, up to the size of the largest.
_MAX_CACHED_BYTES = HISTORY_BYTES
_SIGNALED = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED


class BacklogLoader:
    def __init__(self, connection: NamespaceConnection) -> None:
        self._connection = connection
        self._cached: OrderedDict[str, tuple[Source, int]] = OrderedDict()
        self._cached_bytes = 0

    async def load(self, mailboxes: Mailboxes) -> None:
        for each in mailboxes.ranges():
            if each.run_id not in mailboxes.sources:
                execution = WorkflowExecution(workflow_id=each.workflow_id, run_id=each.run_id)
                mailboxes.sources[each.run_id] = await self._source(execution)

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
        if values := self._connection.values:
            events = [await values.loaded(event) if event.event_type == _SIGNALED else event for event in events]
        source = source_in(events)
        if run_id not in self._cached:
            size = sum(len(signal) for signals in source.values() for signal in signals)
            self._cached[run_id] = source, size
            self._cached_bytes += size
        while self._cached_bytes > _MAX_CACHED_BYTES and len(self._cached) > 1:
            _, (_, size) = self._cached.popitem(last=False)
            self._cached_bytes -= size
        return source

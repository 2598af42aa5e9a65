"""Replays a history in stages, since workflow code cannot wait for a value, and all of them may not fit in memory."""

import copy
from collections.abc import Iterator, Sequence

from temporalio.api.common.v1 import Payloads
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from perdure.large_values.references import may_hold_references, references_in
from perdure.large_values.store import ValueStore
from perdure.replay.executor import Executor
from perdure_protocol.large_values import is_reference

# The events whose values workflow code reads. Those that record its other commands are only compared by name.
_BETWEEN_TASKS = (
    EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED,
    EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_COMPLETED,
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED,
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ADMITTED,
)
_WITHIN_A_TASK = (EventType.EVENT_TYPE_MARKER_RECORDED, EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ACCEPTED)
_READ = frozenset(_BETWEEN_TASKS + _WITHIN_A_TASK)
_TASK_STARTED = EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED


class StagedReplay:
    """Does no I/O, so that it serves both a worker and a check that runs outside any event loop."""

    def __init__(self, executor: Executor, events: Sequence[HistoryEvent]) -> None:
        self._executor = executor
        self._events = events
        # The events that are left to replay once `references` has ended.
        self.rest: list[HistoryEvent] = []

    def references(self) -> Iterator[Payloads]:
        """Replays as far as each reference that the code may read. The caller replaces it with its value, in place."""
        executor, run = self._executor, self._executor.run
        if not executor.started_event_id and run.stored_input is None and is_reference(run.started.input):
            run.stored_input = copy.deepcopy(run.started.input)
            yield run.stored_input
        # How many of `rest` come before the last task. A task is replayed together with the events of its commands.
        before_task = 0
        for event in self._events:
            kind = event.event_type
            if kind == _TASK_STARTED:
                before_task = len(self.rest)
            if kind not in _READ or event.event_id < executor.next_event_id or not may_hold_references(event):
                self.rest.append(event)
                continue
            executor.replay(self.rest if kind in _BETWEEN_TASKS else self.rest[:before_task])
            self.rest, before_task = [each for each in self.rest if each.event_id >= executor.next_event_id], 0
            # A copy, since a message's memory is freed only with the whole history that it is part of.
            self.rest.append(copy.deepcopy(event))
            yield from references_in(self.rest[-1])


async def replay_loading(values: ValueStore | None, executor: Executor, events: Sequence[HistoryEvent]) -> None:
    """As `executor.replay`."""
    if values:
        staged = StagedReplay(executor, events)
        await values.load_in_place(staged.references())
        events = staged.rest
    executor.replay(events)

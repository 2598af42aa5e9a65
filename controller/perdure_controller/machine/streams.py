"""Adds the items that a run's workflow and activities publish, and marks the attempts that are retried.

Items are not events, so no replay reads them. They are stored in the record of the commit that adds them. Snapshots and
packs discard records that have no events, so such items stay in the run's state, unsealed, until the next record with
events takes a copy. From then on they go wherever the history goes.
"""

from collections.abc import Sequence

from temporalio.api.history.v1 import WorkflowExecutionOptionsUpdatedEventAttributes

from perdure_controller.machine import history_limits, workflow_tasks
from perdure_controller.machine.record_format import StoredItems
from perdure_controller.machine.state import ActivityState, Run
from perdure_protocol import limits
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.items_pb2 import ItemBatch
from perdure_protocol.validation import check_name

_SEALING_IDENTITY = "perdure-stream"


def check(batches: Sequence[ItemBatch]) -> int:
    """Returns their size."""
    size = 0
    for batch in batches:
        check_name("The stream's name", batch.stream)
        if not batch.values.payloads:
            raise InvalidArgument("A batch of items is empty.")
        size += batch.ByteSize()
    if size > limits.PUBLISHED_BYTES:
        raise InvalidArgument(f"The items take {size} bytes. One task or call may publish {limits.PUBLISHED_BYTES}.")
    return size


def add(run: Run, batches: Sequence[ItemBatch], activity_id: str = "") -> None:
    for batch in batches:
        offset, values = run.progress.items.end_offset, batch.values
        _append(run, StoredItems(offset, len(values.payloads), batch.stream, activity_id, values.SerializeToString()))


def add_from_activity(run: Run, activity: ActivityState, published: int, batches: Sequence[ItemBatch]) -> None:
    progress = activity.progress
    if published < progress.published_items:
        return
    if published > progress.published_items:
        raise InvalidArgument(f"The attempt has published {progress.published_items} items, and not {published}.")
    run.check_not_held_back()
    history_limits.check_message(run, check(batches))
    first_offset = run.progress.items.end_offset
    began = dict.fromkeys([batch.stream for batch in batches], first_offset) | progress.streams
    if len(began) > limits.STREAMS_PER_ATTEMPT:
        raise InvalidArgument(f"An attempt may publish to at most {limits.STREAMS_PER_ATTEMPT} streams.")
    add(run, batches, activity.scheduled.activity_id)
    progress.streams = began
    progress.published_items += run.progress.items.end_offset - first_offset
    run.change_activity(activity)
    if run.unsealed_bytes >= run.tuning.unsealed_item_bytes:
        _seal(run)


def mark_activity_retry(run: Run, activity: ActivityState) -> None:
    progress = activity.progress
    for stream, since in sorted(progress.streams.items()):
        _mark(run, stream, activity.scheduled.activity_id, since)
    progress.streams, progress.published_items = {}, 0


def inherit(run: Run, predecessor: Run) -> None:
    """Offsets go on from where the predecessor's end. Runs that published nothing are left out of the links back."""
    before, items = predecessor.progress.items, run.progress.items
    if before.end_offset:
        items.first_offset = items.end_offset = before.end_offset
        items.earlier_run_id = predecessor.run_id if _has_items(predecessor) else before.earlier_run_id


def link_replacement(run: Run, replacement: Run) -> None:
    """Leads readers to the run that a reset has made. A closed run with no items is spared the write."""
    if run.close is None or run.progress.items.end_offset:
        run.change()
        run.progress.items.replacement_run_id = replacement.run_id


def mark_workflow_retry(run: Run, failed: Run) -> None:
    if _has_items(failed):
        _mark(run, "", "", failed.progress.items.first_offset)


def first_unsealed_offset(run: Run) -> int:
    return run.unsealed_items[0].offset if run.unsealed_items else run.progress.items.end_offset


def _has_items(run: Run) -> bool:
    return run.progress.items.end_offset > run.progress.items.first_offset


def _mark(run: Run, stream: str, activity_id: str, since: int) -> None:
    _append(run, StoredItems(run.progress.items.end_offset, 1, stream, activity_id, retried_since=since))


def _append(run: Run, items: StoredItems) -> None:
    run.change().items.append(items)
    run.unsealed_items.append(items)
    run.unsealed_bytes += items.size
    run.progress.items.end_offset = items.end_offset


def _seal(run: Run) -> None:
    """Adds an event that changes nothing and that every SDK ignores, so that unsealed items do not pile up."""
    # An event would only be buffered during a workflow task, whose end seals the items anyway.
    task_is_running = run.task is not None and run.task.started_event_id
    if not (task_is_running or run.change().has_events):
        nothing = WorkflowExecutionOptionsUpdatedEventAttributes(identity=_SEALING_IDENTITY)
        workflow_tasks.receive(run, nothing).worker_may_ignore = True

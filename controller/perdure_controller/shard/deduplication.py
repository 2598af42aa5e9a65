"""What a workflow id remembers of the requests that it has accepted, and how that is stored and read.

The head holds the latest starts. Older starts, and the requests of earlier runs, are stored as batches of receipts.
"""

from collections.abc import AsyncIterator

from perdure_cluster.store.interface import Range, prefix_end
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.machine import receipts
from perdure_controller.machine.state import Run
from perdure_controller.shard.cached_run import WorkflowEntry
from perdure_controller.storage.values import WriteSet
from perdure_protocol.conversions import nanos
from perdure_protocol.proto.records_pb2 import CurrentExecution, ReceiptBatch, Receipts

_MAX_RECENT_STARTS = 16


def find_duplicate_start(workflow: WorkflowEntry, request_id: str) -> str:
    """The run that this request has started already, if it is a retry."""
    for start in workflow.current_execution.starts[:] if workflow.current_execution else ():
        if start.request_id == request_id:
            return start.run_id
    known = workflow.receipts.by_digest
    found = known.get(receipts.start_digest(request_id)) if known else None
    return found.run_id if found else ""


def was_refused(workflow: WorkflowEntry, request_id: str) -> bool:
    """Whether this child was told that the id is taken. A late copy of its start must then not begin a run."""
    in_head = workflow.current_execution is not None and request_id in workflow.current_execution.refused
    return in_head or receipts.refused_child_digest(request_id) in workflow.receipts.by_digest


def remember_start(workflow: WorkflowEntry, request_id: str, run_id: str, now: int) -> None:
    if request_id and (current_execution := workflow.current_execution) is not None:
        current_execution.starts.add(request_id=request_id, run_id=run_id)
        if len(current_execution.starts) > _MAX_RECENT_STARTS:
            oldest = current_execution.starts.pop(0)
            workflow.receipts.add(Receipts(run_id=oldest.run_id, digests=receipts.start_digest(oldest.request_id)), now)
        workflow.current_execution_changed = True


def remember_refusal(workflow: WorkflowEntry, request_id: str, now: int) -> None:
    if (current_execution := workflow.current_execution) is not None and not was_refused(workflow, request_id):
        current_execution.refused.append(request_id)
        if len(current_execution.refused) > _MAX_RECENT_STARTS:
            workflow.receipts.add(
                Receipts(digests=receipts.refused_child_digest(current_execution.refused.pop(0))), now
            )
        workflow.current_execution_changed = True


def remember_requests(workflow: WorkflowEntry, run: Run, now: int) -> None:
    if exported := receipts.export(run):
        workflow.receipts.add(exported, now)


def write_receipts(workflow: WorkflowEntry, writes: WriteSet, now: int) -> None:
    current_execution = workflow.current_execution
    # The same commit may delete them all, and etcd refuses a transaction that puts a key and deletes it.
    if current_execution is None or any(
        each.purged and each.run.run_id == current_execution.run_id for each in workflow.changed
    ):
        return
    current_execution.receipts_at = max(now, current_execution.receipts_at + 1)
    workflow.current_execution_changed = True
    writes.put(
        workflow.keys.receipts(current_execution.receipts_at), workflow.receipts.take_unsaved().SerializeToString()
    )


def delete_receipts(
    workflow: WorkflowEntry, current_execution: CurrentExecution, purged: Run, writes: WriteSet, now: int
) -> None:
    """Receipts last as long as the runs that they describe. All of them go with the workflow's current run."""
    keys = workflow.keys
    if current_execution.run_id == purged.run_id:
        workflow.receipts.clear()
        end = prefix_end(keys.receipts_prefix)
    else:
        end = keys.receipts(min(nanos(purged.close.event_time) if purged.close else 0, now - receipts.WINDOW))
    if current_execution.receipts_at:
        writes.delete(keys.receipts_prefix, end)


async def read_receipts(
    reader: BatchedReader, workflow: WorkflowEntry, current_execution: CurrentExecution, since: int
) -> AsyncIterator[tuple[int, Receipts]]:
    """Each with the time at which it was stored, oldest first."""
    if current_execution.receipts_at and current_execution.receipts_at >= since:
        keys = workflow.keys
        async for items in reader.scan(Range(keys.receipts(since), prefix_end(keys.receipts_prefix))):
            for item in items:
                for each in ReceiptBatch.FromString(item.value).receipts:
                    yield keys.time_of_receipts(item.key), each

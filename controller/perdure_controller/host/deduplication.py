"""What a workflow id remembers of the requests that it has accepted, and how that is stored and read.

The head holds the latest starts. Older starts, and the requests of earlier runs, are stored as batches of receipts.
"""

from collections.abc import AsyncIterator

from perdure_cluster.reader import BatchedReader
from perdure_cluster.store import Range, prefix_end
from perdure_controller.host.residents import Workflow
from perdure_controller.machine import receipts
from perdure_controller.machine.state import Run
from perdure_controller.storage.values import Writes
from perdure_protocol.proto.records_pb2 import Head, ReceiptBatch, Receipts
from perdure_protocol.protos import nanos

_STARTS_IN_HEAD = 16


def earlier_start(workflow: Workflow, request_id: str) -> str:
    """The run that this request has started already, if it is a retry."""
    for start in workflow.head.starts[:] if workflow.head else ():
        if start.request_id == request_id:
            return start.run_id
    known = workflow.receipts.by_digest
    found = known.get(receipts.of_start(request_id)) if known else None
    return found.run_id if found else ""


def was_refused(workflow: Workflow, request_id: str) -> bool:
    """Whether this child was told that the id is taken. A late copy of its start must then not begin a run."""
    in_head = workflow.head is not None and request_id in workflow.head.refused
    return in_head or receipts.of_refused_child(request_id) in workflow.receipts.by_digest


def remember_start(workflow: Workflow, request_id: str, run_id: str, now: int) -> None:
    if request_id and (head := workflow.head) is not None:
        head.starts.add(request_id=request_id, run_id=run_id)
        if len(head.starts) > _STARTS_IN_HEAD:
            oldest = head.starts.pop(0)
            workflow.receipts.add(Receipts(run_id=oldest.run_id, digests=receipts.of_start(oldest.request_id)), now)
        workflow.head_changed = True


def remember_refusal(workflow: Workflow, request_id: str, now: int) -> None:
    if (head := workflow.head) is not None and not was_refused(workflow, request_id):
        head.refused.append(request_id)
        if len(head.refused) > _STARTS_IN_HEAD:
            workflow.receipts.add(Receipts(digests=receipts.of_refused_child(head.refused.pop(0))), now)
        workflow.head_changed = True


def remember_requests(workflow: Workflow, run: Run, now: int) -> None:
    if exported := receipts.export(run):
        workflow.receipts.add(exported, now)


def write_receipts(workflow: Workflow, writes: Writes, now: int) -> None:
    head = workflow.head
    # The same commit may delete them all, and etcd refuses a transaction that puts a key and deletes it.
    if head is None or any(each.purged and each.run.run_id == head.run_id for each in workflow.changed):
        return
    head.receipts_at = max(now, head.receipts_at + 1)
    workflow.head_changed = True
    writes.put(workflow.keys.receipts(head.receipts_at), workflow.receipts.take_unsaved().SerializeToString())


def delete_receipts(workflow: Workflow, head: Head, purged: Run, writes: Writes, now: int) -> None:
    """Receipts last as long as the runs that they describe. All of them go with the workflow's current run."""
    keys = workflow.keys
    if head.run_id == purged.run_id:
        workflow.receipts.clear()
        end = prefix_end(keys.receipts_prefix)
    else:
        end = keys.receipts(min(nanos(purged.close.event_time) if purged.close else 0, now - receipts.WINDOW))
    if head.receipts_at:
        writes.delete(keys.receipts_prefix, end)


async def read_receipts(
    reader: BatchedReader, workflow: Workflow, head: Head, since: int
) -> AsyncIterator[tuple[int, Receipts]]:
    """Each with the time at which it was stored, oldest first."""
    if head.receipts_at and head.receipts_at >= since:
        keys = workflow.keys
        async for items in reader.scan(Range(keys.receipts(since), prefix_end(keys.receipts_prefix))):
            for item in items:
                for each in ReceiptBatch.FromString(item.value).receipts:
                    yield keys.time_of_receipts(item.key), each

"""Notes in the archive on the runs that name a stored value, and whose history no worker may have read.

An archived run is in no list, so the workers' sweep would otherwise take such a value for one that nobody names.
"""

from temporalio.api.common.v1 import WorkflowExecution

from perdure_controller.storage.archive import Archive
from perdure_controller.storage.layout import RunName, unread_note
from perdure_controller.storage.values import inline_records
from perdure_protocol.large_values import READ_BY_A_WORKER, REFERENCE


async def note_if_unread(archive: Archive, run: RunName, status: int, pack: bytes) -> None:
    """Call this before the run leaves the lists, so that a sweep always finds it in one place or the other."""
    if status not in READ_BY_A_WORKER and any(REFERENCE in body for body in inline_records(pack)):
        execution = WorkflowExecution(workflow_id=run.workflow_id, run_id=run.run_id)
        await archive.put(unread_note(run), execution.SerializeToString())

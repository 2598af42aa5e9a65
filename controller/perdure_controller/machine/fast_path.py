"""The fast path: one commit holds an activity's result, the workflow task that it causes, and that task's commands."""

from perdure_controller.machine import activities, workflow_tasks
from perdure_controller.machine.record_format import WorkflowTask
from perdure_controller.machine.state import ActivityState, Run
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest
from perdure_protocol.util.units import SECOND

_MAX_WORKFLOW_TIME_LAG = 5 * SECOND
# A worker predicts the time by its event loop's clock, which may tick only once a millisecond. A step can take less.
_MAX_WORKFLOW_TIME_LEAD = SECOND // 500


def try_fast_path(
    run: Run,
    activity: ActivityState,
    request: CompleteAndContinueRequest,
    *,
    worker_matches: bool,
    target_changed: bool = False,
) -> WorkflowTask | None:
    """Completes the activity. If the worker has seen the whole history, also starts the task that it ran early."""
    now, seen = run.now, request.position
    # Any change that the workflow must see adds an event or leaves a task pending.
    unchanged = run.task is None and run.next_event_id == seen.next_event_id and not (run.paused or run.held_back)
    earliest_time = max(activity.progress.started_at, now - _MAX_WORKFLOW_TIME_LAG)
    in_sync = worker_matches and unchanged and earliest_time <= seen.time <= now + _MAX_WORKFLOW_TIME_LEAD
    if in_sync:
        run.now = seen.time
    report = request.activity
    activities.complete(run, activity, report.result, report.identity)
    task = run.task if in_sync else None
    if task is not None:
        workflow_tasks.start(run, task, request.workflow_task.identity, "", seen=seen, target_changed=target_changed)
    run.now = max(run.now, now)
    return task

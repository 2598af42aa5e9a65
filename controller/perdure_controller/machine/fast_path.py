"""One commit a step: an activity's result, the workflow task that it causes, and that task's commands."""

from perdure_controller.machine import activities, workflow_tasks
from perdure_controller.machine.state import ActivityState, Run
from perdure_protocol.proto.records_pb2 import WorkflowTask
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest
from perdure_protocol.util.clock import SECOND

_MAX_WORKFLOW_TIME_LAG = 5 * SECOND


def try_fast_path(
    run: Run, activity: ActivityState, request: CompleteAndContinueRequest, *, stay: bool, target_changed: bool = False
) -> WorkflowTask | None:
    """Completes the activity. If the worker saw all that there is to see, also starts the task that it has run."""
    now, seen = run.now, request.position
    # Whatever a workflow must see adds an event or leaves a task pending.
    unchanged = run.task is None and run.next_event_id == seen.next_event_id and not (run.paused or run.held_back)
    in_step = stay and unchanged and max(activity.progress.started_at, now - _MAX_WORKFLOW_TIME_LAG) <= seen.time <= now
    if in_step:
        run.set_time(seen.time)
    activities.complete(run, activity, request.activity.result, request.activity.identity)
    task = run.task if in_step else None
    if task is not None:
        workflow_tasks.start(run, task, request.workflow_task.identity, "", seen=seen, target_changed=target_changed)
    run.set_time(now)
    return task

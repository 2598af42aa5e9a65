"""Worker sessions: a task started by one of Perdure's own workers times out when that worker's session expires."""

from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.enums.v1 import WorkflowTaskFailedCause as Cause

from perdure_controller.machine import activities, nexus_operations, workflow_tasks
from perdure_controller.machine.state import Run
from perdure_protocol.proto.roles_pb2 import TaskToken


def holders(run: Run) -> list[str]:
    found = [activity.progress.session for activity in run.activities.values()]
    return [session for session in (*found, run.task.session if run.task else "") if session]


def reclaim(run: Run, token: TaskToken, session: str) -> None:
    """A worker's session ids sort by age, so `max` keeps a late request from moving a task to an older session.

    An empty session detaches an activity for good, so that it outlives its worker.
    """
    if token.scheduled_event_id in run.activities:
        activity = activities.from_token(run, token)
        current = activity.progress.session
        activity.progress.session = max(current, session) if current and session else ""
        run.change_activity(activity)
    else:
        task = workflow_tasks.from_token(run, token)
        task.session = max(task.session, session)
        run.change()


def release(run: Run, token: TaskToken) -> None:
    if query := run.queries.get(token.query_id):
        query.offered = False
    elif token.scheduled_event_id in run.activities:
        activities.release(run, activities.from_token(run, token))
    elif token.scheduled_event_id in run.operations:
        nexus_operations.release_task(run, nexus_operations.from_token(run, token))
    else:
        task = workflow_tasks.from_token(run, token)
        workflow_tasks.fail(run, task, Cause.WORKFLOW_TASK_FAILED_CAUSE_RESET_STICKY_TASK_QUEUE, None)


def release_all(run: Run, session: str) -> None:
    """Releases the tasks that the session's worker never received, without counting an attempt."""
    if run.task and run.task.session == session:
        workflow_tasks.fail(run, run.task, Cause.WORKFLOW_TASK_FAILED_CAUSE_RESET_STICKY_TASK_QUEUE, None)
    for activity in [activity for activity in run.activities.values() if activity.progress.session == session]:
        activities.release(run, activity)


def expire(run: Run, session: str) -> None:
    if run.task and run.task.session == session:
        workflow_tasks.time_out(run, run.task)
    for activity in [activity for activity in run.activities.values() if activity.progress.session == session]:
        message = f"The worker {activity.progress.identity} was lost while it ran the activity"
        activities.time_out(run, activity, TimeoutType.TIMEOUT_TYPE_HEARTBEAT, message)

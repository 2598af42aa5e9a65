"""A run's deadlines (timers, timeouts and backoffs): finding the next one, and firing those that are due."""

import heapq
from collections.abc import Iterable

from perdure_controller.machine import activities, nexus_operations, timers, workflow_close, workflow_tasks
from perdure_controller.machine.state import ActivityState, Run


def arm(run: Run, changed: Iterable[ActivityState]) -> None:
    for activity in changed:
        due = activities.deadline(activity) if activity.id in run.activities else None
        if due and (not activity.armed or due[0] < activity.armed):
            activity.armed = due[0]
            heapq.heappush(run.deadlines, (due[0], activity.id))


def earliest(run: Run, *, even_if_held_back: bool = False) -> int:
    """No later than the run's next deadline; 0 if it has none."""
    progress = run.progress
    if run.close is not None or run.staged or (run.held_back and not even_if_held_back):
        return 0
    heap = run.deadlines
    while heap and (id := heap[0][1]) not in run.activities and id not in run.timers and id not in run.operations:
        heapq.heappop(heap)
    found = heap[0][0] if heap else 0
    task = 0 if run.task is None else workflow_tasks.deadline(run, run.task)
    for when in (task, progress.first_task_at, progress.times_out_at):
        if when and (not found or when < found):
            found = when
    return found


def fire(run: Run) -> None:
    """Fires every deadline that is due, in order of time, however late the host is."""
    while 0 < (when := earliest(run)) <= run.now:
        if when == run.progress.times_out_at:
            workflow_close.time_out(run)
        elif when == run.progress.first_task_at:
            workflow_tasks.skip_start_delay(run)
        elif run.task is not None and when == workflow_tasks.deadline(run, run.task):
            workflow_tasks.on_deadline(run, run.task)
        else:
            _fire_first(run)


def _fire_first(run: Run) -> None:
    when, id = heapq.heappop(run.deadlines)
    if timer := run.timers.get(id):
        timers.fire(run, timer)
        return
    if operation := run.operations.get(id):
        nexus_operations.on_alarm(run, operation, when)
        return
    activity = run.activities[id]
    if activity.armed == when:
        activity.armed = 0
        due = activities.deadline(activity)
        if due and due[0] <= when:
            activities.on_deadline(run, activity, due[1])
        arm(run, [activity])

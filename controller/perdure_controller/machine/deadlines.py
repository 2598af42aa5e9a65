"""When a run next needs attention with no request to prompt it, and what happens then."""

import heapq
from collections.abc import Iterable

from perdure_controller.machine import activities, timers, workflow_close, workflow_tasks
from perdure_controller.machine.state import ActivityState, Run


def arm(run: Run, changed: Iterable[ActivityState]) -> None:
    for activity in changed:
        id = activity.id
        if id in run.activities and (due := activities.deadline(activity)) and not 0 < activity.armed <= due[0]:
            activity.armed = due[0]
            heapq.heappush(run.deadlines, (due[0], id))


def earliest(run: Run, *, even_if_held_back: bool = False) -> int:
    """No later than the run's next deadline; 0 if it has none."""
    progress = run.progress
    if run.close is not None or (run.held_back and not even_if_held_back):
        return 0
    heap = run.deadlines
    while heap and heap[0][1] not in run.activities and heap[0][1] not in run.timers:
        heapq.heappop(heap)
    found = heap[0][0] if heap else 0
    task = 0 if run.task is None else workflow_tasks.deadline(run, run.task)
    for when in (task, progress.first_task_at, progress.times_out_at):
        if when and not 0 < found < when:
            found = when
    return found


def fire(run: Run) -> None:
    """Does all that is due. What was due first happens first, however late the host is."""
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
    activity = run.activities[id]
    if activity.armed == when:
        activity.armed = 0
        if (due := activities.deadline(activity)) and due[0] <= when:
            activities.on_deadline(run, activity, due[1])
        arm(run, [activity])

"""The timers that workflow code sets."""

from temporalio.api.enums.v1 import EventType
from temporalio.api.history import v1 as events

from perdure_controller.machine import history, workflow_tasks
from perdure_controller.machine.state import Run, TimerState


def fire(run: Run, timer: TimerState) -> None:
    id = timer.started.timer_started_event_attributes.timer_id
    workflow_tasks.notify(run, events.TimerFiredEventAttributes(timer_id=id, started_event_id=timer.started.event_id))


def buffered_firings(run: Run) -> dict[str, events.HistoryEvent]:
    """Timers that fired during the current workflow task. The workflow has not seen that, and may still cancel them."""
    return {
        event.timer_fired_event_attributes.timer_id: event
        for event in run.buffered
        if event.event_type == EventType.EVENT_TYPE_TIMER_FIRED
    }


def cancel(run: Run, timer_id: str, completed_id: int, identity: str) -> events.HistoryEvent:
    started_id = run.timer_ids.get(timer_id)
    if started_id is None:
        firing = buffered_firings(run)[timer_id]
        started_id = firing.timer_fired_event_attributes.started_event_id
        history.withdraw(run, firing)
    canceled = events.TimerCanceledEventAttributes(
        timer_id=timer_id, started_event_id=started_id, workflow_task_completed_event_id=completed_id, identity=identity
    )
    return history.append(run, canceled)

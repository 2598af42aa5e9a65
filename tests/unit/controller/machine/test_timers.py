from tests.support.temporal_messages import cancel_timer, complete_workflow, names, start_timer
from tests.unit.controller.machine.driver import started


def test_a_timer_fires_once_and_not_early():
    workflow = started(start_timer(seconds=60))
    workflow.wait(59.999)
    workflow.reload()
    assert workflow.news() == ""
    workflow.wait(0.001)
    assert workflow.news() == "TimerFired TaskScheduled"
    workflow.reload()
    workflow.wait(3600)
    assert workflow.news() == ""


def test_a_timer_of_no_length_fires_at_once():
    workflow = started(start_timer(seconds=0))
    workflow.wait(0)
    assert workflow.news() == "TimerFired TaskScheduled"


def test_a_cancelled_timer_does_not_fire_and_its_id_is_free():
    workflow = started(start_timer("t", 5), cancel_timer("t"), start_timer("t", 10))
    workflow.wait(5)
    assert workflow.news() == ""
    workflow.wait(5)
    assert workflow.last("TimerFired").started_event_id == 7


def test_cancelling_a_timer_erases_a_firing_that_the_workflow_has_not_seen():
    workflow = started(start_timer(seconds=5))
    workflow.signal()
    workflow.take_task()
    workflow.news()
    workflow.wait(5)
    workflow.finish(cancel_timer(), complete_workflow())
    assert workflow.news() == "TaskCompleted TimerCanceled ExecutionCompleted"


def test_a_late_host_meets_deadlines_in_their_order():
    timers = [start_timer(str(seconds), seconds) for seconds in (20, 40, 10)]
    workflow = started(*timers, workflow_run_timeout=30)
    workflow.oversleep(60)
    fired = [
        event.timer_fired_event_attributes.timer_id for event in workflow.history if names([event]) == "TimerFired"
    ]
    assert fired == ["10", "20"]
    assert workflow.news().endswith("ExecutionTimedOut")

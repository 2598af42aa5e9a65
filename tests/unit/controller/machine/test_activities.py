import pytest
from temporalio.api.enums.v1 import RetryState, TimeoutType

from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.names import SESSION_PREFIX
from tests.support.temporal_messages import (
    cancel_activity,
    complete_workflow,
    error,
    payloads,
    schedule_activity,
    value_of,
)
from tests.unit.controller.machine.driver import started, with_task


def timeout_of(workflow):
    kind = workflow.last("ActivityTaskTimedOut").failure.timeout_failure_info.timeout_type
    return TimeoutType.Name(kind).removeprefix("TIMEOUT_TYPE_")


def retry_state_of(workflow):
    return RetryState.Name(workflow.last("ActivityTaskFailed").retry_state).removeprefix("RETRY_STATE_")


def assert_retried_after(workflow, seconds):
    workflow.wait(seconds - 0.01)
    assert workflow.offers() == []
    workflow.wait(0.01)
    assert workflow.offers() == ["orders"]


def test_only_the_last_attempt_is_written_and_only_when_it_ends():
    workflow = started(schedule_activity(input=payloads("in")))
    first = workflow.take_activity()
    assert (first.attempt, value_of(first.input)) == (1, "in")
    workflow.fail_activity(first, error("First"))
    workflow.wait(1)
    second = workflow.take_activity()
    assert workflow.news() == ""
    (pending,) = workflow.describe().pending_activities
    assert (pending.attempt, pending.last_failure.message) == (2, "First")

    workflow.complete_activity(second, "out")
    assert workflow.news() == "ActivityTaskStarted ActivityTaskCompleted TaskScheduled"
    begun, completed = workflow.last("ActivityTaskStarted"), workflow.last("ActivityTaskCompleted")
    assert (begun.attempt, begun.last_failure.message) == (2, "First")
    assert (completed.scheduled_event_id, completed.started_event_id, value_of(completed.result)) == (5, 6, "out")


def test_an_activity_waits_on_its_own_queue_or_else_its_workflows():
    workflow = started(schedule_activity("a"), schedule_activity("b", task_queue={"name": "gpus"}))
    assert workflow.offers() == ["orders", "gpus"]


def test_an_activity_takes_the_parts_of_its_priority_that_it_lacks_from_its_workflow():
    workflow = started(
        schedule_activity(priority={"priority_key": 1}), priority={"priority_key": 5, "fairness_key": "ada"}
    )
    for priority in (*workflow.priorities(), workflow.take_activity().priority):
        assert (priority.priority_key, priority.fairness_key) == (1, "ada")


def test_by_default_the_wait_doubles_from_a_second_up_to_a_hundred():
    workflow = started(schedule_activity())
    for seconds in (1, 2, 4, 8, 16, 32, 64, 100, 100):
        workflow.fail_activity(workflow.take_activity())
        assert_retried_after(workflow, seconds)


def test_a_failure_may_name_its_own_wait_past_the_longest():
    workflow = started(schedule_activity(retry_policy={"maximum_interval": 2}))
    workflow.fail_activity(workflow.take_activity(), error(next_retry_delay=30))
    assert_retried_after(workflow, 30)


@pytest.mark.parametrize(
    ("options", "failure", "state"),
    [
        ({"retry_policy": {"maximum_attempts": 1}}, error(), "MAXIMUM_ATTEMPTS_REACHED"),
        ({"retry_policy": {"non_retryable_error_types": ["Fatal"]}}, error(type="Fatal"), "NON_RETRYABLE_FAILURE"),
        ({}, error(non_retryable=True), "NON_RETRYABLE_FAILURE"),
        ({"schedule_to_close_timeout": 5, "retry_policy": {"initial_interval": 6}}, error(), "TIMEOUT"),
    ],
)
def test_a_failure_is_final(options, failure, state):
    workflow = started(schedule_activity(**options))
    workflow.fail_activity(workflow.take_activity(), failure)
    assert workflow.news() == "ActivityTaskStarted ActivityTaskFailed TaskScheduled"
    assert (retry_state_of(workflow), workflow.last("ActivityTaskFailed").failure) == (state, failure)


@pytest.mark.parametrize("timeout", ["schedule_to_start_timeout", "schedule_to_close_timeout"])
def test_an_activity_that_no_worker_takes_is_not_retried(timeout):
    workflow = started(schedule_activity(**{timeout: 5}))
    workflow.wait(5)
    assert workflow.news() == "ActivityTaskTimedOut TaskScheduled"
    assert timeout_of(workflow) == "SCHEDULE_TO_START"


def test_an_attempt_that_takes_too_long_is_retried_and_its_late_result_refused():
    workflow = started(schedule_activity(start_to_close_timeout=5, retry_policy={"maximum_attempts": 2}))
    first = workflow.take_activity()
    workflow.wait(5)
    assert_retried_after(workflow, 1)
    workflow.take_activity()
    with pytest.raises(NotFound):
        workflow.complete_activity(first)
    workflow.wait(5)
    assert workflow.news() == "ActivityTaskStarted ActivityTaskTimedOut TaskScheduled"
    assert timeout_of(workflow) == "START_TO_CLOSE"


def test_a_timeout_with_no_time_left_for_a_retry_is_of_the_whole_activity():
    workflow = started(schedule_activity(start_to_close_timeout=5, schedule_to_close_timeout=5.5))
    workflow.take_activity()
    workflow.wait(5)
    assert timeout_of(workflow) == "SCHEDULE_TO_CLOSE"


def test_the_whole_activitys_timeout_spans_its_attempts():
    workflow = started(schedule_activity(schedule_to_close_timeout=10))
    workflow.fail_activity(workflow.take_activity(), error("First"))
    workflow.wait(9)
    workflow.take_activity()
    workflow.wait(1)
    assert timeout_of(workflow) == "SCHEDULE_TO_CLOSE"
    assert workflow.last("ActivityTaskTimedOut").failure.cause.message == "First"


def test_no_timeout_is_longer_than_the_one_around_it():
    workflow = started(schedule_activity(start_to_close_timeout=500, heartbeat_timeout=900), workflow_run_timeout=100)
    task = workflow.take_activity()
    timeouts = (task.schedule_to_close_timeout, task.start_to_close_timeout, task.heartbeat_timeout)
    assert [timeout.seconds for timeout in timeouts] == [100, 100, 100]


def test_heartbeats_keep_an_attempt_alive_and_their_details_outlast_it():
    workflow = started(schedule_activity(heartbeat_timeout=5, retry_policy={"maximum_attempts": 2}))
    first = workflow.take_activity()
    for progress in range(5):
        workflow.wait(4)
        workflow.heartbeat(first, progress)
    workflow.wait(5)
    assert_retried_after(workflow, 1)
    assert value_of(workflow.take_activity().heartbeat_details) == 4

    workflow.wait(5)
    assert timeout_of(workflow) == "HEARTBEAT"
    assert value_of(workflow.last("ActivityTaskTimedOut").failure.timeout_failure_info.last_heartbeat_details) == 4


def cancel_in_next_task(workflow, *more):
    workflow.signal()
    workflow.take_task()
    workflow.news()
    workflow.finish(cancel_activity(5), *more)


def test_cancelling_a_waiting_activity_needs_no_worker():
    workflow = started(schedule_activity())
    cancel_in_next_task(workflow)
    assert workflow.news() == "TaskCompleted ActivityTaskCancelRequested ActivityTaskCanceled TaskScheduled"


def test_cancelling_a_waiting_activity_frees_its_id_at_once():
    workflow = started(schedule_activity("a"))
    cancel_in_next_task(workflow, schedule_activity("a", input=payloads("again")))
    assert value_of(workflow.take_activity("a").input) == "again"


def test_an_activity_can_be_cancelled_by_the_task_that_schedules_it():
    # Temporal's Go SDK does this, with the id that it expects the event to get.
    workflow = with_task()
    workflow.finish(schedule_activity("a"), schedule_activity("b"), cancel_activity(6))
    assert workflow.news() == (
        "TaskCompleted ActivityTaskScheduled ActivityTaskScheduled ActivityTaskCancelRequested ActivityTaskCanceled "
        "TaskScheduled"
    )
    assert [pending.activity_id for pending in workflow.describe().pending_activities] == ["a"]


def test_a_running_activity_is_cancelled_only_when_it_agrees():
    workflow = started(schedule_activity())
    task = workflow.take_activity()
    with pytest.raises(InvalidArgument):
        workflow.confirm_cancelled(task)
    cancel_in_next_task(workflow)
    assert workflow.news() == "TaskCompleted ActivityTaskCancelRequested"
    workflow.confirm_cancelled(task)
    assert workflow.news() == "ActivityTaskStarted ActivityTaskCanceled TaskScheduled"
    assert workflow.last("ActivityTaskCanceled").latest_cancel_requested_event_id == 10


def test_an_activity_that_was_asked_to_cancel_is_not_retried():
    workflow = started(schedule_activity())
    task = workflow.take_activity()
    cancel_in_next_task(workflow)
    workflow.fail_activity(task)
    assert retry_state_of(workflow) == "CANCEL_REQUESTED"


def test_a_result_that_crosses_a_cancel_is_kept():
    workflow = started(schedule_activity())
    task = workflow.take_activity()
    workflow.signal()
    workflow.take_task()
    workflow.news()
    workflow.complete_activity(task)
    workflow.finish(cancel_activity(5))
    assert workflow.news() == (
        "TaskCompleted ActivityTaskCancelRequested ActivityTaskStarted ActivityTaskCompleted TaskScheduled"
    )


def test_a_result_counts_once_and_not_after_the_close():
    workflow = started(schedule_activity("a"), schedule_activity("b"))
    quick, slow = workflow.take_activity("a"), workflow.take_activity("b")
    workflow.complete_activity(quick)
    with pytest.raises(NotFound):
        workflow.complete_activity(quick)
    workflow.run_task(complete_workflow())
    workflow.news()
    with pytest.raises(NotFound):
        workflow.complete_activity(slow)
    assert workflow.news() == ""


def test_an_activity_that_is_handed_back_costs_no_attempt():
    workflow = started(schedule_activity(retry_policy={"maximum_attempts": 1}))
    undelivered = workflow.take_activity()
    workflow.hand_back(undelivered)
    workflow.wait(0.001)
    assert workflow.take_activity().attempt == 1
    with pytest.raises(NotFound):
        workflow.complete_activity(undelivered)


def test_a_lost_session_ends_its_own_attempts_only():
    workflow = started(schedule_activity("a"), schedule_activity("b"))
    workflow.take_activity("a", session=f"{SESSION_PREFIX}lost")
    kept = workflow.take_activity("b", session=f"{SESSION_PREFIX}alive")
    workflow.lose_session(f"{SESSION_PREFIX}lost")
    workflow.wait(1)
    assert workflow.take_activity("a").attempt == 2
    workflow.complete_activity(kept)
    assert workflow.last("ActivityTaskStarted").attempt == 1


def test_a_late_reclaim_does_not_take_an_attempt_back_to_a_session_that_has_ended():
    first, second, third = (f"{SESSION_PREFIX}{number}" for number in range(3))
    workflow = started(schedule_activity("a"))
    task = workflow.take_activity("a", session=first)
    workflow.reclaim(task, third)
    workflow.reclaim(task, second)
    workflow.lose_session(first)
    workflow.lose_session(second)
    workflow.complete_activity(task)
    assert workflow.last("ActivityTaskStarted").attempt == 1


def test_a_task_that_is_handed_back_twice_in_one_instant_loses_only_its_first_start():
    workflow = started(schedule_activity("a"))
    first = workflow.take_activity("a")
    workflow.hand_back(first)
    second = workflow.take_activity("a")
    with pytest.raises(NotFound):
        workflow.hand_back(first)
    workflow.complete_activity(second)

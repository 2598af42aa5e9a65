import pytest
from temporalio.api.activity.v1 import ActivityOptions
from temporalio.api.enums.v1 import PendingActivityState

from perdure_controller.machine.activity_control import checked_mask
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.names import SESSION_PREFIX
from perdure_protocol.util.units import SECOND
from tests.support.temporal_messages import cancel_activity, error, schedule_activity, value_of, with_durations
from tests.unit.controller.machine.driver import started

HOURLY = {"initial_interval": 3600}


def pending(workflow):
    (activity,) = workflow.describe().pending_activities
    return activity


def state_of(workflow):
    return PendingActivityState.Name(pending(workflow).state).removeprefix("PENDING_ACTIVITY_STATE_")


def failed_once(**options):
    workflow = started(schedule_activity(**{"retry_policy": HOURLY} | options))
    task = workflow.take_activity()
    workflow.heartbeat(task, "halfway")
    workflow.fail_activity(task)
    return workflow


def update(workflow, *paths, **options):
    merged = workflow.control("merged_options", ActivityOptions(**with_durations(options)), checked_mask(paths))
    workflow.control("set_options", merged)


def test_a_paused_activity_starts_no_attempt_and_goes_on_at_once_when_unpaused():
    workflow = failed_once(schedule_to_start_timeout=60)
    workflow.control("pause", "ada", "The bank is down")
    workflow.wait(7200)
    workflow.reload()
    assert (workflow.offers(), workflow.news(), state_of(workflow)) == ([], "", "PAUSED")
    assert pending(workflow).pause_info.manual.reason == "The bank is down"
    attributes = workflow.describe().workflow_execution_info.search_attributes.indexed_fields
    assert attributes["TemporalPauseInfo"].data == b'["property:activityType=work"]'

    workflow.control("unpause", 0)
    workflow.wait(59)
    task = workflow.take_activity()
    assert (task.attempt, value_of(task.heartbeat_details)) == (2, "halfway")


def test_a_paused_activity_can_still_time_out_as_a_whole_or_be_cancelled():
    workflow = started(schedule_activity("a", schedule_to_close_timeout=100), schedule_activity("b"))
    workflow.control("pause", "", "", id="a")
    workflow.control("pause", "", "", id="b")
    workflow.wait(100)
    assert workflow.news() == "ActivityTaskTimedOut TaskScheduled"
    workflow.run_task(cancel_activity(6))
    assert "ActivityTaskCanceled" in workflow.news()


@pytest.mark.parametrize("non_retryable", [False, True])
def test_a_failure_while_paused_ends_the_activity_only_if_it_is_non_retryable(non_retryable):
    workflow = started(schedule_activity(retry_policy={"maximum_attempts": 1}))
    task = workflow.take_activity()
    workflow.control("pause", "", "")
    assert state_of(workflow) == "PAUSE_REQUESTED"
    workflow.fail_activity(task, error(non_retryable=non_retryable))
    assert ("ActivityTaskFailed" in workflow.news()) == non_retryable
    assert non_retryable or state_of(workflow) == "PAUSED"


def test_the_result_of_an_attempt_that_was_paused_and_reset_is_kept():
    workflow = failed_once()
    workflow.wait(3600)
    task = workflow.take_activity()
    workflow.control("pause", "", "")
    workflow.control("reset", 0, attempts=True, heartbeat=True)
    workflow.complete_activity(task, "done")
    assert value_of(workflow.last("ActivityTaskCompleted").result) == "done"


@pytest.mark.parametrize("heartbeat", [False, True])
def test_a_reset_ends_the_backoff_and_counts_attempts_from_one(heartbeat):
    workflow = failed_once()
    workflow.control("reset", 0, attempts=True, heartbeat=heartbeat)
    task = workflow.take_activity()
    assert (task.attempt, task.HasField("heartbeat_details")) == (1, not heartbeat)


def test_jitter_delays_the_next_attempt_by_less_than_its_length():
    workflow = failed_once()
    workflow.control("reset", 600 * SECOND, attempts=True, heartbeat=False)
    assert workflow.offers() == []
    workflow.wait(600)
    assert workflow.offers() == ["orders"]


def test_the_reset_of_a_running_attempt_takes_effect_when_it_is_handed_back():
    workflow = failed_once()
    workflow.wait(3600)
    task = workflow.take_activity()
    workflow.control("reset", 0, attempts=True, heartbeat=True)
    workflow.heartbeat(task, "later")
    workflow.hand_back(task)
    again = workflow.take_activity()
    assert (again.attempt, again.HasField("heartbeat_details")) == (1, False)
    workflow.fail_activity(again)
    assert pending(workflow).attempt == 2


def test_new_options_last_through_a_reload_and_leave_the_history_as_it_was():
    workflow = failed_once()
    changes = {"task_queue": {"name": "gpus"}, "retry_policy": {"initial_interval": 5}}
    update(workflow, "taskQueue.name", "retry_policy.initial_interval", **changes)
    workflow.reload()
    workflow.wait(4.9)
    assert workflow.offers() == []
    workflow.wait(0.1)
    assert workflow.offers() == ["gpus"]
    assert workflow.last("ActivityTaskScheduled").task_queue.name == "orders"


@pytest.mark.parametrize(("session", "seconds"), [("", 600), (f"{SESSION_PREFIX}1", 60)])
def test_a_longer_timeout_reaches_a_running_attempt_unless_its_worker_enforces_the_old_one(session, seconds):
    workflow = started(schedule_activity())
    workflow.take_activity(session=session)
    update(workflow, "start_to_close_timeout", start_to_close_timeout=600)
    workflow.wait(seconds - 1)
    assert pending(workflow).attempt == 1
    workflow.wait(2)
    workflow.take_activity(session=session)
    workflow.wait(599)
    assert (pending(workflow).attempt, state_of(workflow)) == (2, "STARTED")


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([], {}, "names no option"),
        (["activity_type"], {}, "cannot be changed"),
        (["start_to_close_timeout"], {}, "StartToClose"),
        (["heartbeat_timeout"], {"heartbeat_timeout": -1}, "negative"),
        (["retry_policy.maximum_attempts"], {"retry_policy": {"maximum_attempts": -1}}, "negative"),
    ],
)
def test_wrong_options_are_refused(paths, options, message):
    with pytest.raises(InvalidArgument, match=message):
        update(failed_once(), *paths, **options)

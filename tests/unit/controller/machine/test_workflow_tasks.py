import pytest
from temporalio.api.enums.v1 import TimeoutType, WorkflowTaskFailedCause

from perdure_protocol import limits
from perdure_protocol.errors import InvalidArgument, NotFound
from tests.support.temporal_messages import (
    cancel_activity,
    cancel_timer,
    command,
    complete_workflow,
    continue_as_new,
    error,
    fail_workflow,
    marker,
    names,
    payload,
    payloads,
    schedule_activity,
    start_child,
    start_timer,
)
from tests.unit.controller.machine.driver import start, started, with_task


def test_the_shortest_workflow():
    workflow = start()
    assert workflow.news() == "ExecutionStarted TaskScheduled"
    assert workflow.offers() == ["orders"]
    assert names(workflow.take_task().history.events) == "ExecutionStarted TaskScheduled TaskStarted"
    assert workflow.offers() == []
    workflow.finish(complete_workflow("done"))
    assert workflow.news() == "TaskStarted TaskCompleted ExecutionCompleted"
    assert workflow.last("ExecutionCompleted").result == payloads("done")


def test_what_an_sdk_needs_for_replay_is_kept_as_it_was_sent():
    workflow = with_task()
    local_activity = marker("local", details={"result": payloads(7)}, failure=error())
    local_activity.user_metadata.summary.CopyFrom(payload("Counting"))
    workflow.finish(local_activity, sdk_metadata={"core_used_flags": [1, 3]})
    assert workflow.last("TaskCompleted").sdk_metadata.core_used_flags == [1, 3]
    recorded = workflow.last("MarkerRecorded")
    assert (recorded.marker_name, recorded.details["result"], recorded.failure) == ("local", payloads(7), error())
    assert workflow.history[-1].user_metadata == local_activity.user_metadata


def test_news_during_a_task_follows_its_commands_with_outcomes_last():
    workflow = started(schedule_activity(), start_timer(seconds=5))
    activity = workflow.take_activity()
    workflow.signal("first")
    workflow.take_task()
    workflow.news()

    workflow.complete_activity(activity)
    workflow.wait(5)
    workflow.signal("second")
    assert workflow.news() == ""

    workflow.finish(marker())
    assert workflow.news() == (
        "TaskCompleted MarkerRecorded ActivityTaskStarted TimerFired ExecutionSignaled ActivityTaskCompleted "
        "TaskScheduled"
    )
    assert workflow.last("ActivityTaskCompleted").started_event_id == 12


@pytest.mark.parametrize(
    "closing", [complete_workflow(), fail_workflow(), continue_as_new(), command("cancel_workflow_execution")]
)
def test_a_close_that_would_miss_a_signal_voids_all_of_its_task(closing):
    workflow = with_task()
    workflow.signal()
    with pytest.raises(InvalidArgument, match=r"^UnhandledCommand$"):
        workflow.finish(schedule_activity(), closing)
    assert workflow.news() == "TaskFailed ExecutionSignaled TaskScheduled"
    assert (workflow.offers(), workflow.successor) == (["orders"], None)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([schedule_activity(start_to_close_timeout=None)], "BadScheduleActivityAttributes"),
        ([schedule_activity(heartbeat_timeout=-1)], "BadScheduleActivityAttributes"),
        ([schedule_activity(retry_policy={"backoff_coefficient": 0.5})], "BadScheduleActivityAttributes"),
        ([schedule_activity(input=payloads("x" * 3 * limits.MIB))], "BadScheduleActivityAttributes"),
        ([schedule_activity(), schedule_activity()], "ScheduleActivityDuplicateId"),
        ([cancel_activity(99)], "BadRequestCancelActivityAttributes"),
        ([start_timer(seconds=-1)], "BadStartTimerAttributes"),
        ([start_timer(), start_timer()], "StartTimerDuplicateId"),
        ([cancel_timer("unknown")], "BadCancelTimerAttributes"),
        ([start_child(cron_schedule="never")], "BadStartChildExecutionAttributes"),
        ([start_child(search_attributes={"indexed_fields": {"Unknown": payload(1)}})], "BadSearchAttributes"),
        ([complete_workflow(), marker()], "BadRecordMarkerAttributes"),
        ([command("schedule_nexus_operation", endpoint="elsewhere")], "BadScheduleNexusOperationAttributes"),
        ([schedule_activity(str(n)) for n in range(limits.PENDING_PER_KIND + 1)], "PendingActivitiesLimitExceeded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_command_voids_the_good_ones_before_it(bad, cause):
    workflow = with_task()
    with pytest.raises(InvalidArgument, match=f"^{cause}: "):
        workflow.finish(start_timer("good"), *bad)
    assert workflow.news() == "TaskFailed"
    assert WorkflowTaskFailedCause.Name(workflow.last("TaskFailed").cause).title().replace("_", "").endswith(cause)
    assert workflow.take_task().attempt == 2


def test_repeated_failures_do_not_grow_history():
    workflow = with_task()
    workflow.fail_task()
    assert workflow.news() == "TaskFailed"
    for attempt in range(2, 8):
        workflow.wait(10)
        task = workflow.take_task()
        assert (task.attempt, task.started_event_id) == (attempt, 6)
        assert names(task.history.events[3:]) == "TaskFailed TaskScheduled TaskStarted"
        workflow.fail_task()
    assert workflow.news() == ""

    workflow.wait(10)
    workflow.run_task()
    assert workflow.news() == "TaskScheduled TaskStarted TaskCompleted"
    assert workflow.last("TaskScheduled").attempt == 8


def test_a_task_that_keeps_failing_backs_off_and_turns_queries_away():
    workflow = with_task()
    workflow.fail_task()
    assert workflow.can_be_queried()
    for _ in range(2):
        workflow.take_task()
        workflow.fail_task()
    assert (workflow.offers(), workflow.can_be_queried()) == ([], False)
    workflow.wait(10)
    assert workflow.offers() == ["orders"]


def test_an_event_replaces_a_retry_that_has_not_started():
    workflow = with_task()
    workflow.fail_task()
    workflow.signal()
    assert workflow.news() == "TaskFailed ExecutionSignaled TaskScheduled"
    assert workflow.take_task().attempt == 1


def test_an_earlier_attempts_token_is_refused_though_the_event_ids_are_the_same():
    workflow = with_task()
    workflow.fail_task()
    second = workflow.take_task()
    workflow.wait(10)
    assert workflow.take_task().started_event_id == second.started_event_id
    with pytest.raises(NotFound):
        workflow.finish(complete_workflow(), token=second.task_token)
    workflow.finish(complete_workflow())
    with pytest.raises(NotFound):
        workflow.finish(complete_workflow())


def test_a_task_that_is_not_answered_times_out_and_lets_in_what_waited():
    workflow = with_task(workflow_task_timeout=3)
    workflow.signal()
    workflow.wait(2.9)
    assert workflow.news() == ""
    workflow.wait(0.1)
    assert workflow.news() == "TaskTimedOut ExecutionSignaled TaskScheduled"
    assert workflow.last("TaskTimedOut").timeout_type == TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE


def sticky_and_signalled():
    workflow = with_task()
    workflow.finish(sticky="mine")
    workflow.signal()
    workflow.news()
    return workflow


def test_a_sticky_task_has_only_what_its_worker_has_not_seen():
    workflow = sticky_and_signalled()
    assert workflow.offers() == ["mine"]
    task = workflow.take_task()
    assert task.previous_started_event_id == 3
    assert names(task.history.events) == "TaskCompleted ExecutionSignaled TaskScheduled TaskStarted"

    workflow.finish(sticky="")
    workflow.signal()
    assert workflow.offers() == ["orders"]


def test_a_sticky_task_that_is_not_taken_goes_to_any_worker_with_all_history():
    workflow = sticky_and_signalled()
    workflow.wait(5)
    assert workflow.news() == "TaskTimedOut TaskScheduled"
    assert workflow.last("TaskTimedOut").timeout_type == TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_START
    assert workflow.offers() == ["orders"]
    assert workflow.take_task().history.events[0].event_id == 1


def test_a_failure_on_a_sticky_queue_costs_no_attempt():
    workflow = sticky_and_signalled()
    workflow.take_task()
    workflow.fail_task()
    assert workflow.offers() == ["orders"]
    assert workflow.take_task().attempt == 1


def test_a_task_that_is_handed_back_costs_no_attempt():
    workflow = start()
    workflow.hand_back(workflow.take_task())
    assert workflow.take_task().attempt == 1


def test_empty_heartbeats_are_each_owed_a_task_for_half_an_hour():
    workflow = with_task(workflow_task_timeout=120)
    for _ in range(18):
        workflow.wait(100)
        workflow.finish(force_create_new_workflow_task=True)
        workflow.take_task()
        assert workflow.news() == "TaskCompleted TaskScheduled TaskStarted"
    workflow.wait(100)
    with pytest.raises(NotFound, match="heartbeat timeout"):
        workflow.finish(force_create_new_workflow_task=True)
    assert workflow.news() == "TaskTimedOut"
    assert workflow.offers() == ["orders"]


def test_a_memo_is_changed_key_by_key():
    workflow = with_task(memo={"fields": {"kept": payload(1), "changed": payload(2), "removed": payload(3)}})
    changes = {"changed": payload(20), "removed": payload(None), "added": payload(4)}
    workflow.finish(command("modify_workflow_properties", upserted_memo={"fields": changes}))
    memo = workflow.describe().workflow_execution_info.memo
    assert dict(memo.fields) == {"kept": payload(1), "changed": payload(20), "added": payload(4)}

import pytest

from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.proto.roles_pb2 import VerifyChildCompletionResponse
from tests.support.temporal_messages import (
    accept,
    cancel_activity,
    complete_workflow,
    continue_as_new,
    names,
    respond,
    schedule_activity,
    signal_other,
    start_child,
    start_timer,
)
from tests.unit.controller.machine.driver import start, started

KEPT = "ExecutionStarted TaskScheduled TaskStarted TaskFailed"


def test_a_reset_keeps_the_history_before_a_task_and_ends_the_old_run():
    old = started(schedule_activity())
    activity = old.take_activity()
    new = old.reset(4)
    assert new.news() == f"{KEPT} TaskScheduled"
    assert (new.last("TaskFailed").base_run_id, new.last("TaskFailed").new_run_id) == (old.run_id, new.run_id)
    assert old.news() == "ExecutionTerminated"
    with pytest.raises(NotFound):
        old.complete_activity(activity)


def test_work_that_was_pending_at_the_reset_point_is_pending_again():
    old = started(schedule_activity(), start_timer(seconds=60))
    activity = old.take_activity()
    old.signal()
    old.run_task()
    old.complete_activity(activity)
    old.wait(60)
    new = old.reset(10)
    new.news()
    assert new.take_activity().attempt == 1
    new.wait(0)
    assert new.news() == "TimerFired"


def signalled_and_updated():
    workflow = started()
    workflow.signal("written", request_id="once")
    workflow.update("u")
    workflow.run_task(messages=[accept("u"), respond("u")])
    workflow.update("never accepted")
    workflow.take_task()
    workflow.signal("buffered")
    return workflow


@pytest.mark.parametrize(
    ("excluded", "again"),
    [
        ([], "ExecutionSignaled ExecutionUpdateAdmitted ExecutionSignaled"),
        (["RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL"], "ExecutionUpdateAdmitted"),
        (["RESET_REAPPLY_EXCLUDE_TYPE_UPDATE"], "ExecutionSignaled ExecutionSignaled"),
    ],
)
def test_what_callers_were_told_had_arrived_is_applied_again(excluded, again):
    new = signalled_and_updated().reset(4, reset_reapply_exclude_types=excluded)
    assert new.news() == f"{KEPT} {again} TaskScheduled"


def test_a_signal_or_update_that_is_sent_again_after_a_reset_arrives_once():
    new = signalled_and_updated().reset(4)
    new.news()
    new.signal("written", request_id="once")
    new.update("u")
    assert not new.take_task().messages
    new.finish(messages=[accept("u"), respond("u")])
    assert new.news() == "TaskStarted TaskCompleted ExecutionUpdateAccepted ExecutionUpdateCompleted"


def test_a_child_from_before_the_reset_point_is_neither_ended_nor_started_again():
    old = started(start_child())
    child = old.start_child()
    old.hear_answer()
    old.run_task()
    new = old.reset(9)
    new.reload()
    assert (old.owed(), [question.first_run_id for question in new.owed()]) == ([], [child.run_id])
    new.hear_answer(VerifyChildCompletionResponse())
    new.reload()
    assert new.owed() == []
    child.run_task(complete_workflow())
    new.hear_report(*child.owed())
    assert names(new.history[-1:]) == "ChildWorkflowExecutionCompleted"


def test_a_childs_outcome_that_was_waiting_for_a_task_to_end_is_kept():
    old = started(start_child())
    child = old.start_child()
    old.hear_answer()
    old.take_task()
    child.run_task(complete_workflow())
    old.hear_report(*child.owed())
    new = old.reset(9)
    assert (names(new.history[-2:]), new.owed()) == ("ChildWorkflowExecutionCompleted TaskScheduled", [])


def test_an_unanswered_message_keeps_its_request_id_through_resets():
    old = started(start_child(), signal_other("other"))
    before = old.owed()
    old.signal()
    old.run_task()
    new = old.reset(10)
    new.reload()
    assert [message.request_id for message in (new.owed()[0].start, new.owed()[1].signal)] == [
        message.request_id for message in (before[0].start, before[1].signal)
    ]


def test_an_activity_that_was_asked_to_cancel_does_not_run_again():
    old = started(schedule_activity())
    old.take_activity()
    old.signal()
    old.run_task(cancel_activity(5))
    old.signal()
    old.run_task()
    new = old.reset(len(old.history))
    assert names(new.history[-2:]) == "ActivityTaskCanceled TaskScheduled"
    assert not new.describe().pending_activities


def test_a_child_from_after_the_reset_point_ends_with_the_old_run():
    old = started(start_child())
    old.hear_answer()
    old.reset(4)
    assert [message.WhichOneof("message") for message in old.owed()] == ["terminate"]


def test_resetting_a_child_does_not_end_its_parents_wait():
    parent = started(start_child())
    old = parent.start_child()
    parent.hear_answer()
    old.run_task()
    new = old.reset(4)
    assert old.owed() == []
    new.run_task(complete_workflow())
    parent.hear_report(*new.owed())
    assert names(parent.history[-1:]) == "ChildWorkflowExecutionCompleted"


@pytest.mark.parametrize("event_id", [0, 1, 2, 5, 99])
def test_a_reset_point_must_be_in_a_workflow_task(event_id):
    workflow = started(start_timer())
    with pytest.raises(InvalidArgument):
        workflow.reset(event_id)
    assert workflow.news() == ""


def test_a_reset_point_past_the_close_is_refused():
    workflow = start()
    workflow.terminate()
    with pytest.raises(InvalidArgument):
        workflow.reset(4)


def test_a_reset_renews_the_execution_timeout_for_later_runs_too():
    old = started(workflow_execution_timeout=100)
    old.wait(100)
    new = old.reset(4)
    new.run_task(continue_as_new())
    new.successor.wait(99)
    assert new.successor.news() == "ExecutionStarted TaskScheduled"
    new.successor.wait(1)
    assert new.successor.news() == "ExecutionTimedOut"


def test_a_rerun_from_after_a_cancellation_can_be_cancelled_again_by_the_next_owner():
    source = started()
    source.cancel()
    source.run_task(schedule_activity())
    again = source.rerun(source.history[-1].event_id)
    again.reload()
    again.news()
    again.cancel()
    assert "CancelRequested" in again.news()

import pytest

from perdure_protocol.errors import FailedPrecondition, InvalidArgument, NotFound
from tests.support.temporal_messages import (
    accept,
    complete_workflow,
    here,
    marker,
    names,
    reject,
    respond,
    update_request,
    value_of,
)
from tests.unit.controller.machine.driver import start, started, with_task


def carried(task):
    return [message.protocol_instance_id for message in task.messages]


def test_an_update_is_written_only_once_it_is_accepted():
    workflow = started()
    workflow.update("u")
    task = workflow.take_task()
    assert names(task.history.events[4:]) == "TaskScheduled TaskStarted"
    assert (carried(task), task.messages[0].event_id) == (["u"], 5)
    assert workflow.news() == ""

    workflow.finish(messages=[accept("u")])
    assert workflow.news() == "TaskScheduled TaskStarted TaskCompleted ExecutionUpdateAccepted"
    assert workflow.last("ExecutionUpdateAccepted").accepted_request == update_request("u")

    workflow.signal()
    workflow.run_task(messages=[respond("u", 42)])
    completed = workflow.last("ExecutionUpdateCompleted")
    assert (completed.accepted_event_id, value_of(completed.outcome.success)) == (8, 42)


def test_a_rejected_update_leaves_no_trace():
    workflow = started()
    update = workflow.update("u")
    assert not workflow.run_task(messages=[reject("u")])
    assert update.rejection.failure.message == "Not allowed"
    assert (workflow.news(), workflow.offers()) == ("", [])


@pytest.mark.parametrize(
    ("commands", "fields"), [([marker()], {}), ([], {"force_create_new_workflow_task": True})], ids=["command", "beat"]
)
def test_a_task_that_did_more_than_reject_is_written(commands, fields):
    workflow = started()
    workflow.update("u")
    assert workflow.run_task(*commands, messages=[reject("u")], **fields)
    assert workflow.news().startswith("TaskScheduled TaskStarted TaskCompleted")


def test_a_signal_during_a_rejection_makes_its_task_permanent():
    workflow = started()
    workflow.update("u")
    workflow.take_task()
    workflow.signal()
    workflow.finish(messages=[reject("u")])
    assert workflow.news() == "TaskScheduled TaskStarted TaskCompleted ExecutionSignaled TaskScheduled"


def test_an_updates_events_go_where_its_commands_stand():
    workflow = start()
    workflow.update("u")
    workflow.take_task()
    workflow.news()
    accepted, done = accept("u"), respond("u")
    workflow.finish(marker(), here(accepted), marker(), here(done), complete_workflow(), messages=[done, accepted])
    assert workflow.news() == (
        "TaskCompleted MarkerRecorded ExecutionUpdateAccepted MarkerRecorded ExecutionUpdateCompleted "
        "ExecutionCompleted"
    )


def test_repeats_of_an_update_are_one_update():
    workflow = started()
    assert workflow.update("u") is workflow.update("u")
    assert carried(workflow.take_task()) == ["u"]
    workflow.finish(messages=[accept("u")])
    workflow.reload()
    workflow.update("u")
    assert workflow.offers() == []


def test_an_update_during_a_task_rides_on_the_next():
    workflow = with_task()
    workflow.update("u")
    workflow.finish()
    assert workflow.news() == "TaskCompleted"
    assert carried(workflow.take_task()) == ["u"]


def test_an_update_is_sent_again_after_its_task_fails():
    workflow = started()
    workflow.update("u")
    workflow.take_task()
    workflow.fail_task()
    assert carried(workflow.take_task()) == ["u"]


def test_a_heartbeats_task_carries_only_the_updates_that_are_new():
    workflow = start()
    workflow.update("seen")
    workflow.take_task()
    workflow.update("new")
    workflow.finish(force_create_new_workflow_task=True)
    assert carried(workflow.take_task()) == ["new"]


def test_an_update_that_the_worker_ignores_is_rejected_for_it():
    workflow = started()
    update = workflow.update("u")
    workflow.run_task()
    assert update.rejection.failure.application_failure_info.type == "UnprocessedUpdate"
    assert workflow.offers() == []


def test_a_waiting_update_does_not_hold_up_a_close():
    workflow = with_task()
    workflow.update("u")
    workflow.finish(complete_workflow())
    assert workflow.news() == "TaskCompleted ExecutionCompleted"
    with pytest.raises(NotFound):
        workflow.update("u")


@pytest.mark.parametrize(
    "messages",
    [[respond("u")], [accept("unsent")], [accept("u"), reject("u")]],
    ids=["not accepted", "not sent", "accepted and rejected"],
)
def test_answers_out_of_order_fail_the_task(messages):
    workflow = started()
    workflow.update("u")
    with pytest.raises(InvalidArgument, match=r"^BadUpdateWorkflowExecutionMessage: "):
        workflow.run_task(messages=messages)
    assert workflow.news() == "TaskScheduled TaskStarted TaskFailed"


def test_a_workflow_whose_tasks_keep_failing_turns_updates_away():
    workflow = start()
    for _ in range(2):
        workflow.take_task()
        workflow.fail_task()
    with pytest.raises(FailedPrecondition, match="failed state"):
        workflow.update("u")


def test_a_workflow_that_has_only_lost_its_workers_still_takes_updates_and_queries():
    workflow = start()
    for _ in range(3):
        workflow.take_task()
        workflow.wait(10)
    assert workflow.can_be_queried()
    workflow.update("u")
    workflow.wait(1)
    task = workflow.take_task()
    assert (task.attempt, carried(task)) == (4, ["u"])

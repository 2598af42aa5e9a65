import pytest
from temporalio.api.enums.v1 import WorkflowExecutionStatus

from perdure_protocol.errors import FailedPrecondition, InvalidArgument, NotFound
from tests.support.temporal_messages import (
    command,
    complete_workflow,
    continue_as_new,
    names,
    schedule_activity,
    start_timer,
)
from tests.unit.controller.machine.driver import WorkflowBusy, start, started, with_task


def test_signals_share_the_task_that_waits():
    workflow = started()
    for _ in range(3):
        workflow.signal()
    assert workflow.news() == "ExecutionSignaled TaskScheduled ExecutionSignaled ExecutionSignaled"


def test_a_repeated_signal_is_dropped_whether_the_first_is_buffered_written_or_past():
    workflow = with_task()
    workflow.signal(request_id="once")
    workflow.signal(request_id="once")
    workflow.finish()
    workflow.reload()
    workflow.signal(request_id="once")
    workflow.run_task(complete_workflow())
    workflow.signal(request_id="once")
    assert names(workflow.history).count("Signaled") == 1
    with pytest.raises(NotFound):
        workflow.signal(request_id="another")


def test_a_repeated_signal_is_dropped_by_the_runs_that_follow():
    workflow = start()
    workflow.signal(request_id="once")
    for _ in range(2):
        workflow.run_task(continue_as_new())
        workflow = workflow.successor
        workflow.signal(request_id="once")
        assert workflow.news() == "ExecutionStarted TaskScheduled"


def test_signals_cannot_keep_a_workflow_from_closing():
    workflow = with_task()
    workflow.signal()
    with pytest.raises(InvalidArgument, match="UnhandledCommand"):
        workflow.finish(continue_as_new())
    workflow.take_task()
    with pytest.raises(WorkflowBusy):
        workflow.signal()
    workflow.finish(continue_as_new())
    assert workflow.successor.offers() == ["orders"]


def test_a_full_history_refuses_signals_and_work_but_may_continue_as_new():
    workflow = start()
    workflow.limit(history_events=5)
    for _ in range(3):
        workflow.signal()
    with pytest.raises(FailedPrecondition, match="continue as new"):
        workflow.signal()
    with pytest.raises(InvalidArgument, match="continue as new"):
        workflow.run_task(schedule_activity())
    workflow.run_task(continue_as_new())
    assert workflow.successor.news() == "ExecutionStarted TaskScheduled"


def test_a_signal_waits_out_a_start_delay_but_a_cancel_does_not():
    workflow = start(workflow_start_delay=60)
    workflow.signal()
    assert workflow.news() == "ExecutionStarted ExecutionSignaled"
    workflow.cancel()
    assert workflow.news() == "ExecutionCancelRequested TaskScheduled"


def test_a_cancel_is_a_request_that_is_written_once():
    workflow = started()
    workflow.cancel()
    workflow.cancel()
    assert workflow.news() == "ExecutionCancelRequested TaskScheduled"
    workflow.run_task(command("cancel_workflow_execution"))
    workflow.cancel()
    assert workflow.news() == "TaskStarted TaskCompleted ExecutionCanceled"


def test_a_paused_run_keeps_results_and_starts_nothing():
    workflow = started(schedule_activity("a"), schedule_activity("b", task_queue={"name": "gpus"}), start_timer())
    running = workflow.take_activity("a")
    workflow.pause()
    workflow.complete_activity(running)
    workflow.wait(60)
    workflow.reload()
    assert workflow.offers() == []
    status = workflow.describe().workflow_execution_info.status
    assert status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_PAUSED
    with pytest.raises(FailedPrecondition, match="paused"):
        workflow.update("u")

    workflow.unpause()
    assert workflow.offers() == ["orders", "gpus"]
    assert workflow.news() == (
        "ExecutionPaused ActivityTaskStarted ActivityTaskCompleted TaskScheduled TimerFired ExecutionUnpaused"
    )

"""How a run ends, and the run that follows it."""

import pytest
from temporalio.api.enums.v1 import ContinueAsNewInitiator, RetryState

from perdure_protocol.errors import NotFound
from tests.support.temporal_messages import (
    complete_workflow,
    continue_as_new,
    error,
    fail_workflow,
    payloads,
    schedule_activity,
    start_timer,
    value_of,
)
from tests.unit.controller.machine.driver import start, started, with_task


def assert_first_task_after(workflow, seconds):
    workflow.wait(seconds - 0.01)
    assert workflow.offers() == []
    workflow.wait(0.01)
    assert workflow.offers() == ["orders"]


def test_terminating_cuts_a_task_short_and_keeps_what_was_acknowledged():
    workflow = with_task()
    workflow.signal()
    workflow.terminate()
    assert workflow.news() == "TaskFailed ExecutionSignaled ExecutionTerminated"
    for late in (workflow.finish, workflow.terminate, workflow.signal):
        with pytest.raises(NotFound):
            late()


def test_nothing_happens_after_the_close():
    workflow = started(schedule_activity(schedule_to_start_timeout=5), start_timer(), complete_workflow())
    workflow.wait(3600)
    assert (workflow.news(), workflow.offers()) == ("", [])


def test_a_runs_timeout_counts_from_the_end_of_its_start_delay():
    workflow = start(workflow_start_delay=60, workflow_run_timeout=30)
    assert_first_task_after(workflow, 60)
    workflow.wait(29.9)
    assert workflow.news() == "ExecutionStarted TaskScheduled"
    workflow.wait(0.1)
    assert (workflow.news(), workflow.successor) == ("ExecutionTimedOut", None)


def test_continuing_as_new_keeps_what_the_command_does_not_replace():
    workflow = started(continue_as_new(input=payloads(2)), input=payloads(1), workflow_run_timeout=100)
    assert workflow.last("ExecutionContinuedAsNew").new_execution_run_id == workflow.successor.run_id
    second = workflow.successor.last("ExecutionStarted")
    assert (value_of(second.input), second.workflow_type.name, second.workflow_run_timeout.seconds) == (2, "order", 100)

    workflow.successor.run_task(continue_as_new(workflow_type={"name": "refund"}, task_queue={"name": "refunds"}))
    assert workflow.successor.successor.offers() == ["refunds"]
    third = workflow.successor.successor.last("ExecutionStarted")
    assert (third.workflow_type.name, third.HasField("input")) == ("refund", False)
    assert (third.first_execution_run_id, third.continued_execution_run_id) == ("first", workflow.successor.run_id)


def test_the_execution_timeout_spans_the_chain_and_is_not_retried():
    workflow = start(workflow_execution_timeout=100, retry_policy={})
    workflow.wait(70)
    workflow.run_task(continue_as_new(retry_policy={}))
    workflow = workflow.successor
    workflow.wait(30)
    assert workflow.last("ExecutionTimedOut").retry_state == RetryState.RETRY_STATE_TIMEOUT
    assert workflow.successor is None


def test_a_failed_run_is_retried_by_a_new_one_until_the_attempts_are_used():
    policy = {"initial_interval": 5, "maximum_attempts": 3}
    workflow = started(fail_workflow(error("Attempt 1")), input=payloads("in"), retry_policy=policy)
    for attempt, backoff in ((2, 5), (3, 10)):
        assert workflow.last("ExecutionFailed").new_execution_run_id == workflow.successor.run_id
        workflow = workflow.successor
        options = workflow.last("ExecutionStarted")
        assert (options.attempt, value_of(options.input)) == (attempt, "in")
        assert options.continued_failure.message == f"Attempt {attempt - 1}"
        assert options.initiator == ContinueAsNewInitiator.CONTINUE_AS_NEW_INITIATOR_RETRY
        assert_first_task_after(workflow, backoff)
        workflow.run_task(fail_workflow(error(f"Attempt {attempt}")))
    assert workflow.last("ExecutionFailed").retry_state == RetryState.RETRY_STATE_MAXIMUM_ATTEMPTS_REACHED
    assert workflow.successor is None


def test_a_run_that_times_out_is_retried():
    workflow = started(workflow_run_timeout=30, retry_policy={})
    workflow.wait(30)
    assert workflow.last("ExecutionTimedOut").new_execution_run_id == workflow.successor.run_id
    assert workflow.successor.last("ExecutionStarted").attempt == 2


def test_a_run_is_not_retried_without_a_policy_or_after_a_cancel_or_a_termination():
    assert started(fail_workflow()).successor is None
    cancelled, terminated = start(retry_policy={}), start(retry_policy={})
    cancelled.cancel()
    cancelled.run_task(fail_workflow())
    terminated.terminate()
    assert (cancelled.successor, terminated.successor) == (None, None)


def test_each_cron_run_gets_the_last_result_and_any_failure_since():
    workflow = start(cron_schedule="*/5 * * * *")
    assert_first_task_after(workflow, 300)
    workflow.wait(20)
    workflow.run_task(complete_workflow("first"))

    workflow = workflow.successor
    assert_first_task_after(workflow, 280)
    workflow.run_task(fail_workflow(error("second")))

    workflow = workflow.successor
    options = workflow.last("ExecutionStarted")
    assert (value_of(options.last_completion_result), options.continued_failure.message) == ("first", "second")
    assert_first_task_after(workflow, 300)
    workflow.run_task(complete_workflow("third"))

    options = workflow.successor.last("ExecutionStarted")
    assert (value_of(options.last_completion_result), options.HasField("continued_failure")) == ("third", False)


def test_a_suspension_outlasts_a_timeout_and_its_retry():
    workflow = started(workflow_run_timeout=60, retry_policy={"maximum_attempts": 3})
    workflow.pause()
    workflow.wait(60)
    retry = workflow.successor
    retry.wait(5)
    retry.reload()
    assert retry.offers() == []
    retry.unpause()
    assert retry.offers() == ["orders"]

import json

import pytest
from temporalio.api.common.v1 import Callback, Payload
from temporalio.api.enums.v1 import EventType, TimeoutType

from perdure_protocol import links
from perdure_protocol.errors import FailedPrecondition, InvalidArgument, NotFound
from perdure_protocol.large_values import REFERENCE
from tests.support.temporal_messages import (
    accept,
    call_operation,
    cancel_operation,
    complete_workflow,
    continue_as_new,
    fail_workflow,
    payload,
    respond,
    start_timer,
)
from tests.unit.controller.machine.driver import WorkflowBusy, start, started, with_task

BACKING = links.event_link("bank", "debit/1", "first", EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED, 1)
STARTED = {"async_success": {"operation_token": "debit/1", "links": [links.to_url(BACKING)]}}


def handler_error(kind):
    return {"message": "Not now", "nexus_handler_failure_info": {"type": kind}}


def callback_in(task):
    request = task.request.start_operation
    return Callback(nexus={"url": request.callback, "header": dict(request.callback_header)})


def waiting_caller(**options):
    """A caller whose operation, event 5, has started, and the callback that will complete it."""
    caller = started(call_operation(**options))
    task = caller.take_nexus_task()
    caller.answer_nexus_task(task, start_operation=STARTED)
    caller.run_task()
    caller.news()
    return caller, callback_in(task)


def some_callbacks(count):
    caller = started(*(call_operation() for _ in range(count)))
    return [callback_in(caller.take_nexus_task(5 + number)) for number in range(count)]


def completion_of(callback, result="done"):
    (completion,) = started(complete_workflow(result), completion_callbacks=[callback]).owed()
    return completion


def owed_to(workflow):
    return [message.token.scheduled_event_id for message in workflow.owed()]


def test_retries_add_no_events_and_keep_the_request_id():
    caller = started(call_operation(input=payload(5), nexus_header={"Trace": "abc"}))
    first = caller.take_nexus_task()
    assert (first.request.header["trace"], first.request.header["request-timeout"]) == ("abc", "10000ms")
    caller.fail_nexus_task(first, failure=handler_error("INTERNAL"))
    assert caller.offers() == []
    caller.wait(1)
    unanswered = caller.take_nexus_task()
    caller.wait(12)
    with pytest.raises(NotFound):
        caller.answer_nexus_task(unanswered, start_operation=STARTED)
    (pending,) = caller.describe().pending_nexus_operations
    assert (pending.attempt, pending.last_attempt_failure.nexus_handler_failure_info.type) == (3, "UPSTREAM_TIMEOUT")
    last = caller.take_nexus_task()
    assert last.request.start_operation == first.request.start_operation
    caller.answer_nexus_task(last, start_operation={"sync_success": {"payload": payload(6)}})
    assert caller.news() == "NexusOperationCompleted TaskScheduled"
    assert caller.last("NexusOperationCompleted").result == payload(6)


def test_an_older_sdks_error_is_read_and_not_retried():
    caller = started(call_operation())
    details = json.dumps({"applicationFailureInfo": {"type": "Overdrawn"}}).encode()
    failure = {"message": "No money", "metadata": {"type": "temporal.api.failure.v1.Failure"}, "details": details}
    caller.fail_nexus_task(caller.take_nexus_task(), error={"error_type": "BAD_REQUEST", "failure": failure})
    cause = caller.last("NexusOperationFailed").failure.cause
    assert cause.nexus_handler_failure_info.type == "BAD_REQUEST"
    assert (cause.cause.message, cause.cause.application_failure_info.type) == ("No money", "Overdrawn")


def test_a_waiting_task_follows_its_endpoint_and_its_policy():
    caller = started(call_operation())
    caller.endpoint.task_queue = None
    caller.wait(10)
    assert "does not exist" in caller.describe().pending_nexus_operations[0].last_attempt_failure.message
    caller.endpoint.task_queue = "moved"
    caller.wait(1)
    assert caller.offers() == ["moved"]
    caller.endpoint.is_allowed = False
    caller.wait(10)
    assert caller.last("NexusOperationFailed").failure.cause.nexus_handler_failure_info.type == "UNAUTHORIZED"


@pytest.mark.parametrize("kind", ["schedule_to_close", "schedule_to_start", "start_to_close"])
def test_timeouts(kind):
    caller = started(call_operation(**{f"{kind}_timeout": 100}))
    if kind == "start_to_close":
        caller.wait(200)
        caller.answer_nexus_task(caller.take_nexus_task(), start_operation=STARTED)
    caller.reload()
    caller.wait(99)
    assert "TimedOut" not in caller.news()
    caller.wait(1)
    timeout = caller.last("NexusOperationTimedOut").failure.cause.timeout_failure_info
    assert TimeoutType.Name(timeout.timeout_type) == f"TIMEOUT_TYPE_{kind.upper()}"


def test_a_cancel_waits_for_the_start_and_is_retried():
    caller = started(call_operation(), cancel_operation(5))
    caller.answer_nexus_task(caller.take_nexus_task(), start_operation=STARTED)
    caller.take_task()
    caller.fail_nexus_task(caller.take_nexus_task(), failure=handler_error("UNAVAILABLE"))
    caller.wait(1)
    task = caller.take_nexus_task()
    assert task.request.cancel_operation.operation_token == "debit/1"
    caller.answer_nexus_task(task, cancel_operation={})
    caller.finish()
    assert caller.news().endswith("TaskCompleted NexusOperationCancelRequestCompleted TaskScheduled")
    assert caller.offers() == ["orders"]


@pytest.mark.parametrize(
    "commands",
    [
        [call_operation(endpoint="unknown")],
        [call_operation(service="")],
        [call_operation(nexus_header={"long": "x" * 9000})],
        [call_operation(endpoint="__temporal_system")],
        [cancel_operation(5)],
        [call_operation(), cancel_operation(5), cancel_operation(5)],
    ],
)
def test_a_bad_command_fails_the_task(commands):
    caller = with_task()
    with pytest.raises(InvalidArgument, match="NexusOperationAttributes"):
        caller.finish(*commands)
    assert caller.news() == "TaskFailed"


def test_a_completion_may_overtake_the_handlers_answer_and_may_be_repeated():
    caller = started(call_operation())
    task = caller.take_nexus_task()
    for _ in range(2):
        caller.hear_completion(completion_of(callback_in(task)))
    with pytest.raises(NotFound):
        caller.answer_nexus_task(task, start_operation=STARTED)
    assert caller.news() == "NexusOperationStarted TaskScheduled NexusOperationCompleted"


@pytest.mark.parametrize("where", ["input", "answer", "callback"])
def test_a_reference_to_a_stored_value_fails_the_operation(where):
    reference = Payload(metadata={"encoding": REFERENCE}, data=b"{}")
    if where == "input":
        caller = started(call_operation(input=reference))
    elif where == "answer":
        caller = started(call_operation())
        caller.answer_nexus_task(caller.take_nexus_task(), start_operation={"sync_success": {"payload": reference}})
    else:
        caller, callback = waiting_caller()
        completion = completion_of(callback)
        completion.result.CopyFrom(reference)
        caller.hear_completion(completion)
    assert "reference to a stored value" in caller.last("NexusOperationFailed").failure.cause.message
    assert caller.offers() == ["orders"]


def test_callbacks_pass_to_the_next_run_until_the_workflow_ends():
    first, attached = some_callbacks(2)
    handler = with_task(completion_callbacks=[first], retry_policy={"maximum_attempts": 2})
    handler.attach(attached)
    handler.finish()
    handler.run_task(fail_workflow())
    retry = handler.successor
    retry.wait(1)
    retry.run_task(continue_as_new())
    assert handler.owed() == retry.owed() == []
    last = retry.successor
    last.terminate()
    assert owed_to(last) == [5, 6]
    assert last.owed()[0].failure.HasField("terminated_failure_info")
    last.hear_answer()
    assert owed_to(last) == [6]


def test_a_cron_workflow_completes_its_operation_with_its_first_run():
    handler = start(completion_callbacks=some_callbacks(1), cron_schedule="* * * * *")
    handler.wait(60)
    handler.run_task(complete_workflow())
    assert owed_to(handler) == [5]
    assert not handler.successor.describe().callbacks


def test_an_updates_callbacks_are_due_when_it_completes_or_its_run_closes():
    first, attached, unlucky = some_callbacks(3)
    handler = started()
    handler.update("a", completion_callbacks=[first])
    handler.update("b", completion_callbacks=[unlucky])
    handler.run_task(messages=[accept("a"), accept("b")])
    assert handler.attach(attached, update="a")
    handler.signal()
    handler.take_task()
    with pytest.raises(WorkflowBusy):
        handler.attach(unlucky, update="a")
    handler.finish(messages=[respond("a", 1)])
    assert not handler.attach(unlucky, update="a")
    assert [message.result for message in handler.owed()] == [payload(1)] * 2
    handler.hear_answer()
    handler.signal()
    handler.run_task(continue_as_new())
    assert owed_to(handler) == [6, 7]
    assert handler.owed()[1].failure.application_failure_info.type == "AcceptedUpdateCompletedWorkflow"


def test_a_reset_of_the_handler_keeps_its_callers_waiting():
    first, attached = some_callbacks(2)
    handler = started(completion_callbacks=[first])
    handler.attach(attached)
    again = handler.reset(4)
    assert handler.owed() == []
    again.run_task(complete_workflow())
    assert owed_to(again) == [5, 6]


def test_a_reset_of_the_caller_keeps_what_the_handler_has_answered():
    caller, callback = waiting_caller()
    caller.hear_completion(completion_of(callback))
    again = caller.reset(9)
    assert again.last("NexusOperationCompleted").result == payload("done")
    assert again.owed() == []


def test_a_reset_of_the_caller_asks_for_a_callback_that_it_may_have_missed():
    caller, callback = waiting_caller()
    caller.terminate()
    caller.hear_completion(completion_of(callback))
    again = caller.reset(9)
    assert [(message.namespace, message.workflow_id) for message in again.owed()] == [("bank", "debit/1")]
    again.hear_answer()
    again.hear_completion(completion_of(callback))
    assert again.last("NexusOperationCompleted").result == payload("done")


def test_an_operation_called_again_after_a_reset_ignores_the_old_callback():
    caller, callback = waiting_caller()
    again = caller.reset(4)
    again.run_task(call_operation())
    (operation,) = again.describe().pending_nexus_operations
    stale = completion_of(callback)
    stale.token.scheduled_event_id = operation.scheduled_event_id
    again.hear_completion(stale)
    assert "NexusOperationCompleted" not in again.news()


def test_a_rerun_shares_no_operation_with_its_source():
    source = started(start_timer(), call_operation(), completion_callbacks=some_callbacks(1))
    rerun = source.rerun(5)
    rerun.wait(0)
    requests = [each.take_nexus_task(6).request.start_operation.request_id for each in (source, rerun)]
    assert requests[0] != requests[1]
    rerun.terminate()
    assert rerun.owed() == []

    caller, callback = waiting_caller()
    caller.signal()
    caller.run_task(start_timer())
    step = caller.history[-1].event_id
    with pytest.raises(FailedPrecondition, match="has not finished"):
        caller.rerun(step)
    caller.hear_completion(completion_of(callback))
    assert caller.rerun(step).last("NexusOperationCompleted").result == payload("done")

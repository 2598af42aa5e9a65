"""Children, and signals and cancels between workflows."""

import pytest
from temporalio.api.enums.v1 import ParentClosePolicy, StartChildWorkflowExecutionFailedCause

from perdure_protocol.errors import AlreadyExists, NotFound
from tests.support.temporal_messages import (
    cancel_other,
    command,
    complete_workflow,
    continue_as_new,
    fail_workflow,
    signal_other,
    start_child,
    value_of,
)
from tests.unit.controller.machine.driver import started


def family(**options):
    parent = started(start_child(**options))
    child = parent.start_child()
    parent.hear_answer()
    assert parent.news() == "ChildWorkflowExecutionStarted TaskScheduled"
    return parent, child


def test_a_child_knows_its_parent_and_takes_its_queue_and_priority():
    child = started(start_child(), priority={"priority_key": 2}).start_child()
    options = child.last("ExecutionStarted")
    assert (options.parent_workflow_execution.run_id, options.parent_initiated_event_id) == ("first", 5)
    assert options.root_workflow_execution.workflow_id == "order"
    assert (child.offers(), options.priority.priority_key) == (["orders"], 2)


@pytest.mark.parametrize(
    ("end", "outcome"),
    [
        (lambda child: child.run_task(complete_workflow()), "Completed"),
        (lambda child: child.run_task(fail_workflow()), "Failed"),
        (lambda child: child.run_task(command("cancel_workflow_execution")), "Canceled"),
        (lambda child: child.terminate(), "Terminated"),
        (lambda child: child.wait(30), "TimedOut"),
    ],
)
def test_a_parent_hears_once_how_its_child_ended(end, outcome):
    parent, child = family(workflow_run_timeout=30)
    end(child)
    child.reload()
    (report,) = child.owed()
    parent.hear_report(report)
    parent.hear_report(report)
    assert parent.news() == f"ChildWorkflowExecution{outcome}"
    assert parent.last(f"ChildWorkflowExecution{outcome}").started_event_id == 6
    child.hear_answer()
    assert child.owed() == []


def test_only_the_last_run_of_a_childs_chain_reports():
    parent, child = family()
    child.run_task(continue_as_new())
    assert child.owed() == []
    child.successor.run_task(complete_workflow("last"))
    parent.hear_report(*child.successor.owed())
    assert value_of(parent.last("ChildWorkflowExecutionCompleted").result) == "last"


def test_a_child_that_ends_before_its_start_is_answered_is_recorded_in_order():
    parent = started(start_child())
    child = parent.start_child()
    child.run_task(complete_workflow())
    parent.signal()
    parent.take_task()
    parent.news()
    parent.hear_report(*child.owed())
    parent.finish()
    assert parent.news() == "TaskCompleted ChildWorkflowExecutionStarted ChildWorkflowExecutionCompleted TaskScheduled"
    assert (parent.last("ChildWorkflowExecutionCompleted").started_event_id, parent.owed()) == (10, [])


def test_a_child_id_that_is_taken_is_an_event_for_the_workflow():
    parent = started(start_child())
    parent.hear_answer(AlreadyExists("Taken"))
    assert parent.news() == "StartChildWorkflowExecutionFailed TaskScheduled"
    cause = StartChildWorkflowExecutionFailedCause.Name(parent.last("StartChildWorkflowExecutionFailed").cause)
    assert cause.endswith("WORKFLOW_ALREADY_EXISTS")
    assert not parent.describe().pending_children


@pytest.mark.parametrize(
    ("policy", "sent"),
    [("UNSPECIFIED", ["terminate"]), ("TERMINATE", ["terminate"]), ("REQUEST_CANCEL", ["cancel"]), ("ABANDON", [])],
)
def test_a_closed_parent_owes_its_child_the_policy_until_it_is_answered(policy, sent):
    parent, _ = family(parent_close_policy=ParentClosePolicy.Value(f"PARENT_CLOSE_POLICY_{policy}"))
    parent.terminate()
    parent.reload()
    assert [message.WhichOneof("message") for message in parent.owed()] == sent
    for _ in sent:
        parent.hear_answer()
    assert (parent.news(), parent.owed()) == ("ExecutionTerminated", [])


def test_a_start_that_may_have_been_sent_comes_before_the_policy():
    parent = started(start_child())
    (start,) = parent.owed()
    parent.terminate()
    parent.reload()
    assert parent.owed()[0] == start
    parent.hear_answer()
    parent.reload()
    assert [message.WhichOneof("message") for message in parent.owed()] == ["terminate"]


def test_no_policy_is_sent_to_whatever_holds_the_id_of_a_refused_child():
    parent = started(start_child())
    parent.terminate()
    parent.hear_answer(AlreadyExists("Taken"))
    parent.reload()
    assert parent.owed() == []


def test_a_child_never_starts_if_its_parent_closed_in_the_same_task():
    assert started(start_child(), complete_workflow()).owed() == []


def test_an_abandoned_child_starts_though_its_parent_closed_in_the_same_task():
    parent = started(start_child(parent_close_policy="PARENT_CLOSE_POLICY_ABANDON"), complete_workflow())
    assert parent.start_child().offers() == ["orders"]


def test_a_message_keeps_its_request_id_from_host_to_host():
    workflow = started(start_child(), signal_other("other"), signal_other("other"))
    child, first, second = before = workflow.owed()
    workflow.reload()
    assert workflow.owed() == before
    assert len({"", child.start.request_id, first.signal.request_id, second.signal.request_id}) == 4


@pytest.mark.parametrize(
    ("message", "refusal", "event"),
    [
        (signal_other("other"), None, "ExternalWorkflowExecutionSignaled"),
        (signal_other("other"), NotFound("No"), "SignalExternalWorkflowExecutionFailed"),
        (cancel_other("other"), None, "ExternalWorkflowExecutionCancelRequested"),
        (cancel_other("other"), NotFound("No"), "RequestCancelExternalWorkflowExecutionFailed"),
    ],
)
def test_a_sender_hears_whether_its_message_arrived(message, refusal, event):
    workflow = started(message)
    workflow.hear_answer(refusal)
    assert (workflow.news(), workflow.owed()) == (f"{event} TaskScheduled", [])
    assert (workflow.last(event).initiated_event_id, workflow.last(event).workflow_execution.workflow_id) == (
        5,
        "other",
    )

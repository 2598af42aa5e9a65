"""A history is imported an event at a time, and the driver compares each step with a load."""

import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from perdure_controller.machine import imports
from perdure_protocol.errors import CallError, ResourceExhausted
from perdure_protocol.proto.imports_pb2 import FinishImport, SourceRun
from perdure_protocol.signal_backlog import BACKLOG_HEADER
from tests.support.temporal_messages import (
    attributes,
    complete_workflow,
    error,
    schedule_activity,
    signal_other,
    start_child,
    start_timer,
)
from tests.unit.controller.machine.driver import NOON, Workflow, start, started, with_task


class Imported(Workflow):
    def __init__(self, source):
        run = imports.stage("default", "order", source.run_id, SourceRun(started_at=NOON), source.now)
        imports.extend(run, source.history[:1])
        super().__init__(run)
        for event in source.history[1:]:
            self._step(imports.extend, [event])
        self._description = source.describe()
        self.news()

    def go(self, **fields):
        self._step(imports.finish, FinishImport(description=self._description, **fields))
        return self


def test_a_staged_run_does_nothing_and_takes_nothing_until_it_goes():
    run = Imported(started(schedule_activity(), start_timer(seconds=60)))
    run.oversleep(120)
    for request in (run.signal, run.cancel, run.terminate, run.pause, lambda: run.update("u")):
        with pytest.raises(ResourceExhausted, match="staged"):
            request()
    assert (run.news(), run.offers()) == ("", [])
    run.go().wait(0)
    assert (run.news(), run.offers()) == ("TimerFired TaskScheduled", ["orders", "orders"])


def test_an_activity_keeps_its_attempts_and_its_time_of_retry():
    source = started(schedule_activity(retry_policy={"initial_interval": 30}))
    attempt = source.take_activity()
    source.heartbeat(attempt, "halfway")
    source.fail_activity(attempt, error("Once"))
    source.wait(10)
    run = Imported(source).go()
    assert run.describe().pending_activities == source.describe().pending_activities
    run.wait(19)
    assert run.offers() == []
    run.wait(1)
    assert run.take_activity().attempt == 2


def test_a_run_gets_a_task_only_if_it_had_or_was_due_one():
    assert Imported(started()).go().offers() == []
    waiting = Imported(start()).go()
    assert (waiting.news(), waiting.offers()) == ("", ["orders"])
    assert Imported(with_task()).go().news() == "TaskFailed TaskScheduled"
    failing = with_task()
    failing.fail_task()
    assert Imported(failing).go().news() == "TaskScheduled"


def test_a_start_delay_and_a_run_timeout_count_from_the_start_on_the_source():
    source = start(workflow_start_delay=60, workflow_run_timeout=100)
    source.wait(50)
    run = Imported(source).go()
    run.wait(9)
    assert run.news() == ""
    run.wait(100)
    assert run.news() == "TaskScheduled"
    run.wait(1)
    assert run.news() == "ExecutionTimedOut"


@pytest.mark.parametrize(("notifies_family", "owed"), [(True, ["terminate"]), (False, [])])
def test_a_closed_run_sends_only_its_parent_close_policies_and_only_if_asked(notifies_family, owed):
    source = started(start_child(), signal_other("other"))
    source.signal()
    source.run_task(complete_workflow())
    run = Imported(source).go(notifies_family=notifies_family)
    assert [message.WhichOneof("message") for message in run.owed()] == owed


def in_another_namespace(history):
    attributes(history[4]).namespace = "bank"


def with_a_parent_elsewhere(history):
    attributes(history[0]).parent_workflow_execution.workflow_id = "parent"
    attributes(history[0]).parent_workflow_namespace = "bank"


def with_a_callback(history):
    attributes(history[0]).completion_callbacks.add().nexus.url = "http://localhost/"


def with_a_backlog(history):
    attributes(history[0]).header.fields[BACKLOG_HEADER].data = b""


def with_an_unknown_attribute(history):
    attributes(history[0]).search_attributes.indexed_fields["Colour"].data = b"1"


def of_the_wrong_type(history):
    history[3].event_type = EventType.EVENT_TYPE_TIMER_FIRED


def with_a_gap(history):
    del history[2]


def with_an_update_out_of_order(history):
    completion = HistoryEvent(event_id=6, event_type=EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_COMPLETED)
    completion.workflow_execution_update_completed_event_attributes.meta.update_id = "u"
    history.append(completion)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (in_another_namespace, "another namespace"),
        (with_a_parent_elsewhere, "another namespace"),
        (with_a_callback, "callback"),
        (with_a_backlog, "reserved"),
        (with_an_unknown_attribute, "not defined"),
        (of_the_wrong_type, "does not know"),
        (with_a_gap, "Event 3 is missing"),
        (with_an_update_out_of_order, "not accepted"),
    ],
)
def test_a_history_that_the_engine_must_not_act_on_is_refused(spoil, message):
    history = started(start_child()).history
    spoil(history)
    with pytest.raises(CallError, match=message):
        for event in history:
            imports.check_event(event, "default", {})
        imports.check_sequence(imports.stage("default", "order", "id", SourceRun(), NOON), history, may_close=True)

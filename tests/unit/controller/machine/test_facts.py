"""Events survive being stored as facts, whoever wrote them, and bytes that are not a record are refused."""

import pytest
from temporalio.api.history.v1 import HistoryEvent

from perdure_controller.machine import facts, record_format
from perdure_controller.machine.record_format import Record, UnreadableRecord
from perdure_protocol.proto.records_pb2 import Envelope
from tests.support.temporal_messages import payload, payloads, schedule_activity
from tests.unit.controller.machine.driver import NOON, started


def stored_and_read(events):
    record = Record(events[0].event_id, [facts.from_event(event) for event in events])
    return record_format.decode(record_format.encode(record)).events()[:]


def history_of_a_step():
    command = schedule_activity(input=payloads(1), header={"fields": {"trace": payload("t")}})
    command.user_metadata.summary.CopyFrom(payload("Charge the card"))
    workflow = started(command)
    workflow.fail_activity(workflow.take_activity())
    workflow.wait(1)
    workflow.complete_activity(workflow.take_activity(), "paid")
    return workflow.history


def test_a_step_is_rendered_with_all_that_its_command_and_its_attempts_gave():
    scheduled, begun, completed = history_of_a_step()[4:7]
    options = scheduled.activity_task_scheduled_event_attributes
    assert (options.activity_id, options.input, options.workflow_task_completed_event_id) == ("a", payloads(1), 4)
    assert options.header.fields["trace"] == payload("t")
    assert scheduled.user_metadata.summary == payload("Charge the card")
    attempt = begun.activity_task_started_event_attributes
    assert (attempt.attempt, attempt.last_failure.message) == (2, "Boom")
    assert begun.event_time.ToNanoseconds() == NOON + 10**9
    assert completed.activity_task_completed_event_attributes.result == payloads("paid")


def test_events_keep_the_fields_that_only_another_server_would_set():
    events = history_of_a_step()
    for event in events:
        event.task_id, event.version = 1_048_576 + event.event_id, 3
        event.links.add().workflow_event.workflow_id = "caller"
    events[4].activity_task_scheduled_event_attributes.use_workflow_build_id = True
    assert stored_and_read(events) == events


def test_an_empty_input_differs_from_none():
    kind = {"event_type": "EVENT_TYPE_ACTIVITY_TASK_SCHEDULED", "event_time": {"seconds": 1}}
    events = [
        HistoryEvent(event_id=5, **kind, activity_task_scheduled_event_attributes={"input": {}, "header": {}}),
        HistoryEvent(event_id=6, **kind, activity_task_scheduled_event_attributes={}),
    ]
    assert stored_and_read(events) == events


def test_a_record_in_format_1_gives_its_events_and_keeps_its_size():
    events = history_of_a_step()
    body = Envelope(version=1, events=events, progress={"format_1_transitions": 7}).SerializeToString()
    record = record_format.decode(body)
    assert (record.events()[:], record.transitions, record.history_bytes(len(body))) == (events, 7, len(body))


def test_what_decoding_adds_to_a_record_is_not_stored():
    # Or it would take the place of the next field that records gain.
    unsigned = record_format.encode(Record(version=3))
    record = record_format.decode(unsigned + Envelope(signature={"mac": b"signed"}).SerializeToString())
    assert record.signature.mac == b"signed"
    assert record_format.encode(record) == unsigned


@pytest.mark.parametrize(
    "encoded", [b"\xc1", b"\x92\x01", b"\x92\x01\x91\x91\x63", b"\x92\x01\x91\x92\x00\xc4\x01\xff"]
)
def test_a_damaged_record_is_refused(encoded):
    with pytest.raises(UnreadableRecord):
        record_format.decode(Envelope(record=encoded).SerializeToString())


def test_a_damaged_payload_is_refused_when_it_is_read():
    body = record_format.encode(Record(7, [facts.ActivityCompleted(NOON, 5, 6, "worker", b"\xff")]))
    with pytest.raises(UnreadableRecord):
        record_format.decode(body).events()

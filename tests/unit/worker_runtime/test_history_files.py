"""Histories as Temporal's tools export them."""

import json
import random

import pytest
from google.protobuf.json_format import MessageToJson
from temporalio.api.enums.v1 import EventType

import perdure
from perdure.replayer import parse_history
from tests.support.histories import Recorder


@perdure.workflow
async def draw():
    await perdure.activity_named("first")()
    await perdure.activity_named(f"draw-{random.random()}")()


@pytest.fixture
def history():
    """Its second draw replays only if the cause of the failed task is read, since a reset changes the seed."""
    with Recorder(draw) as run:
        run.task()
        run.add("workflow_task_failed", cause="WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW", new_run_id="run-2")
        run.complete("first").task()
    return run.history


def in_old_spelling(history):
    text = MessageToJson(history).replace("WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW", "ResetWorkflow")
    for name in EventType.keys():  # noqa: SIM118
        text = text.replace(f'"{name}"', f'"{name.removeprefix("EVENT_TYPE_").title().replace("_", "")}"')
    return text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("write", [MessageToJson, in_old_spelling])
def test_either_spelling_is_read(history, write, encoding):
    data = write(history).encode(encoding)
    assert parse_history(data) == history
    perdure.check_replay(data, [draw])


def test_an_unknown_event_is_read_and_fails_the_replay_unless_workers_may_ignore_it(history):
    document = json.loads(in_old_spelling(history))
    document["events"].append({"eventId": len(history.events) + 1, "eventType": "FromTheFuture"})
    with pytest.raises(perdure.Stalled, match=f"Event {len(history.events) + 1} has an eventType that is"):
        perdure.check_replay(json.dumps(document), [draw])
    document["events"][-1]["workerMayIgnore"] = True
    perdure.check_replay(json.dumps(document), [draw])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a history in JSON"),
        ("[]", 'list of "events"'),
        ('{"events": "none"}', 'list of "events"'),
        ('{"events": [1]}', "not a history in JSON"),
        ('{"events": [{"eventId": "one"}]}', "eventId"),
        ('{"events": []}', "its first event"),
        ('{"events": [{"eventId": 2, "eventType": "WorkflowExecutionStarted"}]}', "event 1 is missing"),
    ],
)
def test_what_is_not_a_history_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_history(text)

import json

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure

from perdure_model.definition.summary import MEMO_KEY
from perdure_model.presentation.status import stalls_at, summarize_status
from perdure_operator.reconcilers import run_status
from perdure_operator.reconcilers.start_request import json_payload
from perdure_operator.reconcilers.status import stored_size, truncate
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_protocol.util.cron_fields import cron_strings
from perdure_protocol.util.units import SECOND


def completed(payload):
    run = RunStatus()
    run.close_event.workflow_execution_completed_event_attributes.result.payloads.append(payload)
    return run


def test_five_minutes_with_no_worker_is_a_stall():
    run = RunStatus(awaited_workers=[{"task_queue": "orders", "since": 1000 * SECOND}])
    assert stalls_at(run) == 1300 * SECOND
    before, after = (summarize_status(run, seconds * SECOND) for seconds in (1299, 1300))
    assert (before.stalled, after.stalled) == (False, True)
    assert after.reason == "WaitingForWorker"
    assert '"orders"' in after.message


def test_five_minutes_with_a_pod_that_cannot_start_is_a_stall():
    run = RunStatus()
    beat = {"job": "load", "cannotStart": "ImagePullBackOff", "since": "1970-01-01T00:01:00Z"}
    activity = run.description.pending_activities.add(activity_type={"name": "perdure.job.wait"})
    activity.heartbeat_details.payloads.append(json_payload(beat))
    before, after = (summarize_status(run, seconds * SECOND) for seconds in (359, 360))
    assert (before.stalled, after.stalled) == (False, True)
    assert after.reason == "PodCannotStart"
    assert "ImagePullBackOff" in after.message


@pytest.mark.parametrize(
    ("payload", "why"),
    [
        (json_payload("x" * 9000), "over 8192 bytes"),
        (json_payload("<" * 2000), "over 8192 bytes"),
        (json_payload([float("nan")]), "cannot store the number NaN"),
        (json_payload({"id": 2**70}), "cannot store the number 1180591620717411303424"),
        (Payload(metadata={"encoding": b"binary/encrypted"}, data=b"\x00"), "binary/encrypted"),
    ],
)
def test_a_result_that_status_cannot_hold_is_left_out_with_a_note(payload, why):
    fields = run_status.status_fields(completed(payload))
    assert "result" not in fields
    assert why in fields["resultNote"]


def test_the_largest_status_leaves_room_for_the_conditions():
    steps = [{"name": f"step-{n}", "state": "Failed", "message": "<" * 150} for n in range(25)]
    failure = Failure(message="é" * 99_999, stack_trace="&" * 99_999 + "last line")
    attributes = {"failure": Failure(message="A step failed", cause=failure)}
    failed = RunStatus(close_event={"workflow_execution_failed_event_attributes": attributes})
    for run in (completed(json_payload("x" * 8190)), failed):
        info = run.description.workflow_execution_info
        info.execution.workflow_id = info.type.name = "w" * 1000
        info.memo.fields[MEMO_KEY].CopyFrom(json_payload({"finished": 25, "total": 25, "steps": steps}))
        fields = run_status.status_fields(run)
        assert fields["steps"][-1]["name"] == "step-24"
        condition = {"message": truncate("<" * 9999, 600), "rest": "x" * 150}
        assert stored_size([fields, info.execution.workflow_id, [condition] * 4]) < 16 << 10
    assert fields["failure"]["stackTrace"].endswith("last line")


def test_stored_size_allows_for_the_api_servers_escapes():
    assert stored_size("<a>") == len(json.dumps("<a>").replace("<", r"\u003c").replace(">", r"\u003e"))


def test_cron_runs_on_either_day_field_as_a_cronjob_does():
    assert cron_strings("0 2 1 * mon") == ["0 2 1 * *", "0 2 * * mon"]
    assert cron_strings("0 2 ? * mon") == ["0 2 * * mon"]
    assert cron_strings("@daily") == ["@daily"]


def test_cron_steps_are_read_as_a_cronjob_does():
    assert cron_strings("0 2 * * 1/2") == ["0 2 * * 1-6/2"]
    assert cron_strings("0 2 */1 * mon") == ["0 2 * * mon"]

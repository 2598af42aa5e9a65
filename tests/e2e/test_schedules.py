"""WorkflowSchedule."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import grpc
import pytest
from kubernetes.client import ApiException

from tests.e2e.stack import DEFINITION, EXECUTION, QUEUE, SCHEDULE, condition, run_of

pytestmark = pytest.mark.usefixtures("worker")

STAMP = {
    "taskQueue": QUEUE,
    "steps": [{"name": "stamp", "activity": {"name": "echo", "input": "${string(run.scheduledTime)}"}}],
    "output": "${steps.stamp.output}",
}


def wait_for_runs(namespace, schedule, holds):
    return namespace.wait_for_list(EXECUTION, holds, label_selector=f"perdure.io/schedule={schedule}")


def test_runs_appear_as_owned_executions_within_the_history_limit(namespace):
    template = {"metadata": {"labels": {"team": "data"}}, "spec": {"definitionRef": {"name": "stamp"}}}
    created = namespace.create(SCHEDULE, "often", {"every": "2s", "successfulHistoryLimit": 2, "template": template})
    namespace.wait_for("often", "Ready", "WaitingForDefinition", kind=SCHEDULE, status="False")
    namespace.create(DEFINITION, "stamp", STAMP)
    status = namespace.wait(SCHEDULE, "often", lambda often: often["status"]["startedRuns"] >= 3)["status"]
    assert status["lastScheduleTime"] < status["nextScheduleTime"]

    namespace.patch(SCHEDULE, "often", spec={"suspend": True})
    status = namespace.wait_for("often", "Ready", "Suspended", kind=SCHEDULE)["status"]
    assert "nextScheduleTime" not in status
    kept = wait_for_runs(
        namespace, "often", lambda runs: [run["status"].get("phase") for run in runs] == ["Complete"] * 2
    )
    last = kept[-1]
    assert last["metadata"]["name"] == status["lastExecution"]
    assert last["metadata"]["labels"]["team"] == "data"
    assert last["metadata"]["ownerReferences"][0]["uid"] == created["metadata"]["uid"]
    assert datetime.fromisoformat(last["status"]["result"]) == datetime.fromisoformat(status["lastScheduleTime"])


def test_a_skipped_run_makes_an_event_and_deletion_stops_everything(stack, namespace):
    namespace.create(SCHEDULE, "crowded", {"every": "1s", "template": {"spec": run_of("sleeper")}})
    namespace.wait_for_event("crowded", "RunSkipped")
    assert namespace.get(SCHEDULE, "crowded")["status"]["startedRuns"] == 1
    [run] = wait_for_runs(namespace, "crowded", bool)
    namespace.wait_for(run["metadata"]["name"], "Running", "WaitingForTimer")

    namespace.delete(SCHEDULE, "crowded")
    namespace.wait_until_gone(SCHEDULE, "crowded")
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        stack.call("DescribeSchedule", namespace, schedule_id="crowded")
    namespace.wait_until_gone(EXECUTION, run["metadata"]["name"], timeout=120)
    assert stack.describe(namespace, run["spec"]["workflowId"]).HasField("close_time")


def test_cron_reads_its_time_zone_and_an_invalid_edit_pauses_the_schedule(stack, namespace):
    spec = {"cron": "30 2 1 7 *", "timeZone": "Asia/Kolkata", "template": {"spec": run_of("run_id")}}
    namespace.create(SCHEDULE, "summer", spec)
    next_time = namespace.wait_for("summer", "Ready", kind=SCHEDULE)["status"]["nextScheduleTime"]
    assert f"{datetime.fromisoformat(next_time).astimezone(ZoneInfo('Asia/Kolkata')):%m-%d %H:%M}" == "07-01 02:30"

    namespace.patch(SCHEDULE, "summer", spec={"cron": "61 2 1 7 *"})
    invalid = namespace.wait_for("summer", "Stalled", "InvalidSpec", kind=SCHEDULE)
    assert condition(invalid, "Ready")["message"].startswith("spec.cron: ")
    assert stack.call("DescribeSchedule", namespace, schedule_id="summer").schedule.state.paused
    namespace.patch(SCHEDULE, "summer", spec=spec)
    namespace.wait_for("summer", "Ready", "Scheduled", kind=SCHEDULE)


def test_several_cron_lines_and_a_condition(namespace):
    template = {"spec": run_of("run_id")}
    with pytest.raises(ApiException, match="set exactly one of cron, crons and every"):
        namespace.create(SCHEDULE, "both", {"cron": "@daily", "crons": ["@daily"], "template": template})
    namespace.create(SCHEDULE, "twice", {"crons": ["0 0 29 2 *", "0 0 * * *"], "template": template})
    next_time = namespace.wait_for("twice", "Ready", kind=SCHEDULE)["status"]["nextScheduleTime"]
    assert datetime.fromisoformat(next_time) - datetime.now(UTC) <= timedelta(days=1)

    namespace.create(SCHEDULE, "picky", {"every": "1s", "when": "${schedule.failed}", "template": template})
    stalled = namespace.wait_for("picky", "Stalled", "StartRefused", kind=SCHEDULE)
    assert "must be true or false" in condition(stalled, "Ready")["message"]
    assert stalled["status"]["startedRuns"] == 0
    namespace.patch(SCHEDULE, "picky", spec={"when": "${schedule.succeeded < 1}"})
    namespace.wait(SCHEDULE, "picky", lambda picky: picky["status"]["startedRuns"] == 1)

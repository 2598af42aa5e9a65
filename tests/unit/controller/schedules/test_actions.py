"""A schedule's transitions, with the test in the place of the clock and the runs."""

import json

import pytest
from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflowservice import v1 as api

from perdure_controller.schedules import actions, commands, views
from perdure_protocol.calls.schedules import CONDITION_MEMO
from perdure_protocol.errors import AlreadyExists, FailedPrecondition, InvalidArgument, ResourceExhausted, Unimplemented
from perdure_protocol.limits import REQUEST_ID_SECONDS
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_protocol.util.units import SECOND

MINUTE = 60 * SECOND


def schedule_of(overlap="SKIP", every=60, jitter=0, state=None, workflow_id="w", **policies):
    return {
        "spec": {"interval": [{"interval": {"seconds": every}}], "jitter": {"seconds": jitter}},
        "action": {"start_workflow": {"workflow_id": workflow_id}},
        "policies": {"overlap_policy": f"SCHEDULE_OVERLAP_POLICY_{overlap}", **policies},
        "state": state,
    }


class Driver:
    """Drives a schedule that is created at minute 0. Times are in minutes."""

    def __init__(self, *args, when=None, **options):
        request = api.CreateScheduleRequest(schedule_id="s", schedule=schedule_of(*args, **options))
        if when:
            request.memo.fields[CONDITION_MEMO].data = json.dumps(when).encode()
        self.record = commands.create(None, request, 0)
        self.progress, self.info = self.record.progress, self.record.progress.info
        self.requests = []

    def at(self, minute):
        """The minutes of the actions that start."""
        started, before = [], None
        while before != (before := self.record.SerializeToString()):
            actions.plan(self.record, int(minute * MINUTE))
            for action in list(self.progress.starting):
                self.requests.append(actions.build_start_request(self.record, action))
                started.append(action.nominal / MINUTE)
                actions.record_start(self.record, action, f"run-{action.number}", int(minute * MINUTE))
        return started

    def end(self, status="COMPLETED", **attributes):
        run = RunStatus(close_event={f"workflow_execution_{status.lower()}_event_attributes": attributes})
        run.description.workflow_execution_info.status = f"WORKFLOW_EXECUTION_STATUS_{status}"
        actions.record_end(self.record, self.progress.open[0], run)

    def patch(self, minute, request_id="", **patch):
        commands.patch(self.record, api.PatchScheduleRequest(patch=patch, request_id=request_id), int(minute * MINUTE))

    def update(self, minute, token=b"", **options):
        request = api.UpdateScheduleRequest(schedule=schedule_of(**options), conflict_token=token)
        commands.update(self.record, request, int(minute * MINUTE))


@pytest.mark.parametrize(
    ("overlap", "while_running", "after_its_end", "skipped"),
    [
        ("SKIP", [], [], 3),
        ("BUFFER_ONE", [], [2], 2),
        ("BUFFER_ALL", [], [2], 0),
        ("CANCEL_OTHER", [], [4], 2),
        ("TERMINATE_OTHER", [], [4], 2),
        ("ALLOW_ALL", [2, 3, 4], [], 0),
    ],
)
def test_overlap_policies(overlap, while_running, after_its_end, skipped):
    driver = Driver(overlap)
    assert driver.at(0.9) == []
    assert driver.at(1) == [1]
    assert driver.at(2) + driver.at(3) + driver.at(4) == while_running
    driver.end()
    assert driver.at(4.5) == after_its_end
    assert driver.info.overlap_skipped == skipped
    assert actions.next_wake(driver.record) == 5 * MINUTE


def test_after_an_outage_only_times_within_the_catchup_window_run():
    driver = Driver("ALLOW_ALL", catchup_window={"seconds": 150})
    assert driver.at(2000) == [1998, 1999, 2000]
    assert driver.info.missed_catchup_window == 1997


def test_a_backlog_larger_than_the_waiting_room_loses_nothing():
    driver = Driver("BUFFER_ALL")
    total = actions.MAX_WAITING_ACTIONS + 50
    started = driver.at(total)
    assert len(driver.progress.waiting) == actions.MAX_WAITING_ACTIONS
    assert actions.next_wake(driver.record) is None
    while driver.progress.waiting:
        driver.end()
        started += driver.at(total)
    assert started == list(range(1, total + 1))


def test_times_during_a_pause_never_run_but_triggers_do():
    driver = Driver("ALLOW_ALL")
    driver.patch(0.5, pause="why")
    assert (driver.at(3), actions.next_wake(driver.record)) == ([], None)
    driver.patch(3.5, trigger_immediately={})
    assert driver.at(3.5) == [3.5]
    driver.patch(5.5, unpause="go")
    assert driver.at(6) == [6]


def test_the_limit_counts_only_scheduled_actions_that_start():
    driver = Driver(state={"limited_actions": True, "remaining_actions": 2})
    assert driver.at(1) + driver.at(2) == [1]
    driver.patch(2.5, trigger_immediately={"overlap_policy": "SCHEDULE_OVERLAP_POLICY_ALLOW_ALL"})
    assert driver.at(2.5) == [2.5]
    assert len(views.description(driver.record, 0).info.future_action_times) == 1
    driver.end()
    assert driver.at(3) == [3]
    driver.end()
    driver.end()
    assert (driver.at(9), actions.next_wake(driver.record)) == ([], None)


def test_a_backfill_includes_both_ends_and_may_be_long():
    driver = Driver("ALLOW_ALL", state={"paused": True})
    driver.patch(0, backfill_request=[{"start_time": {"seconds": 600}, "end_time": {"seconds": 72_000}}])
    assert driver.at(0) == list(range(10, 1201))
    assert len({request.request_id for request in driver.requests}) == driver.info.action_count == 1191
    assert len(driver.progress.open) == len(driver.info.recent_actions) == actions.RECENT_ACTIONS


def test_two_starts_of_one_workflow_id_are_never_in_doubt_together():
    driver = Driver("ALLOW_ALL")
    driver.patch(0.5, trigger_immediately={})
    driver.patch(0.5, trigger_immediately={})
    actions.plan(driver.record, MINUTE // 2)
    assert (len(driver.progress.starting), len(driver.progress.waiting)) == (1, 1)


def test_an_update_does_not_redirect_a_start_that_is_in_doubt():
    driver = Driver()
    actions.plan(driver.record, MINUTE)
    first = actions.build_start_request(driver.record, driver.progress.starting[0])
    driver.update(1.1, workflow_id="other")
    assert driver.at(1.1) == [1]
    assert (driver.requests[0].workflow_id, driver.requests[0].request_id) == (
        "w-1970-01-01T00:01:00Z",
        first.request_id,
    )


def test_an_update_runs_what_was_due_and_none_of_the_new_specs_past():
    driver = Driver("ALLOW_ALL", every=600)
    driver.update(12.5, overlap="ALLOW_ALL", every=60)
    assert driver.at(13) == [10, 13]


@pytest.mark.parametrize("every", [60, 120])
def test_an_update_keeps_overdue_times_that_the_waiting_room_cannot_hold(every):
    driver = Driver("BUFFER_ALL")
    total = actions.MAX_WAITING_ACTIONS + 50
    started = driver.at(total)
    driver.update(total + 0.5, overlap="BUFFER_ALL", every=every, workflow_id="other")
    driver.update(total + 4.5, overlap="ALLOW_ALL", every=600)
    started += driver.at(total + 10)
    assert started == [*range(1, total + 1), *range(total + every // 60, total + 5, every // 60), total + 10]


def test_an_update_after_an_outage_keeps_the_times_within_the_catchup_window():
    window = {"overlap": "ALLOW_ALL", "catchup_window": {"seconds": 150}}
    driver = Driver(**window)
    driver.update(2000, every=3600, **window)
    assert driver.at(2000) == [1998, 1999, 2000]
    assert driver.info.missed_catchup_window == 1997
    assert actions.next_wake(driver.record) == 2040 * MINUTE


def test_replaced_specs_are_bounded_and_a_pause_drops_their_times():
    driver = Driver("BUFFER_ALL")
    driver.at(1000)
    for number in range(commands.MAX_REPLACED_SPECS):
        driver.update(1000 + number, overlap="BUFFER_ALL", every=61 + number)
    with pytest.raises(FailedPrecondition, match="still catching up"):
        driver.update(2000, overlap="BUFFER_ALL")
    driver.patch(2000, pause="why")
    driver.update(2000.5, overlap="BUFFER_ALL")
    assert not driver.record.definition.replaced_specs
    assert next(actions.unhandled(driver.record)).nominal == 2001 * MINUTE


def test_an_update_keeps_an_action_that_only_jitter_holds_back():
    driver = Driver(every=3600, jitter=3000)
    assert actions.next_wake(driver.record) > 60.1 * MINUTE
    driver.update(60.1, every=3600, jitter=3000)
    assert driver.at(119) == [60]


def test_the_next_run_gets_the_last_result_and_any_failure_since():
    driver = Driver()
    driver.at(1)
    driver.end(result={"payloads": [{"data": b"1"}]})
    driver.at(2)
    driver.end("FAILED", failure={"message": "no"})
    driver.at(3)
    driver.end(result={"payloads": [{"data": b"3"}]})
    driver.at(4)
    told = [([p.data for p in r.last_completion_result.payloads], r.continued_failure.message) for r in driver.requests]
    assert told == [([], ""), ([b"1"], ""), ([b"1"], "no"), ([b"3"], "")]


@pytest.mark.parametrize(
    ("status", "pauses"), [("FAILED", True), ("TIMED_OUT", True), ("CANCELED", False), ("TERMINATED", False)]
)
def test_pause_on_failure(status, pauses):
    driver = Driver("BUFFER_ALL", pause_on_failure=True)
    driver.at(2)
    driver.end(status)
    assert driver.at(2) == ([] if pauses else [2])
    assert ("w-1970-01-01T00:01:00Z" in driver.progress.state.notes) == driver.progress.state.paused == pauses
    assert WorkflowExecutionStatus.Name(driver.info.recent_actions[0].start_workflow_status).endswith(status)


def test_a_refused_start_is_counted_and_explained():
    driver = Driver()
    actions.plan(driver.record, MINUTE)
    actions.record_start(driver.record, driver.progress.starting[0], InvalidArgument("no such attribute"), MINUTE)
    assert (driver.info.buffer_dropped, driver.info.action_count) == (1, 0)
    assert "no such attribute" in driver.info.invalid_schedule_error
    assert driver.at(2) == [2]
    assert driver.info.invalid_schedule_error == ""


@pytest.mark.parametrize("refusal", [InvalidArgument("no such attribute"), AlreadyExists("the id is taken")])
def test_a_start_that_begins_no_run_does_not_count_against_the_limit(refusal):
    driver = Driver("ALLOW_ALL", state={"limited_actions": True, "remaining_actions": 1})
    driver.patch(0.5, trigger_immediately={})
    actions.plan(driver.record, MINUTE)
    for action in list(driver.progress.starting):
        actions.record_start(driver.record, action, refusal, MINUTE)
    assert driver.at(2) + driver.at(3) == [2]


def test_a_request_that_is_sent_again_applies_once():
    driver = Driver("ALLOW_ALL")
    driver.patch(0.1, "id", trigger_immediately={})
    driver.patch(0.2, "id", trigger_immediately={})
    assert driver.at(0.3) == [0.1]
    request = api.CreateScheduleRequest(schedule=schedule_of(), request_id="first")
    record = commands.create(None, request, 0)
    assert commands.create(record, request, MINUTE) is record
    request.request_id = "second"
    with pytest.raises(AlreadyExists):
        commands.create(record, request, MINUTE)


def test_requests_are_remembered_for_as_long_as_they_may_be_retried_however_many_come():
    driver = Driver("ALLOW_ALL", every=86_400)
    driver.patch(1, "first", trigger_immediately={})
    for number in range(commands.MAX_REMEMBERED_REQUESTS - 1):
        driver.patch(2, f"other-{number}", unpause="go")
    window = REQUEST_ID_SECONDS / 60
    with pytest.raises(ResourceExhausted, match="at most 2000 changes"):
        driver.patch(1 + window, "one too many", unpause="go")
    driver.patch(1 + window, "first", trigger_immediately={})
    assert driver.at(1 + window) == [1]
    driver.patch(3 + window, "one too many", trigger_immediately={})
    assert driver.at(3 + window) == [3 + window]
    assert len(driver.progress.recent_requests) < 20


def test_a_request_that_format_1_remembered_applies_once():
    driver = Driver("ALLOW_ALL")
    driver.progress.recent_request_ids.append("id")
    driver.patch(0.1, "id", trigger_immediately={})
    assert driver.at(0.2) == []


def test_a_stale_conflict_token_is_refused():
    driver = Driver()
    stale = commands.conflict_token(driver.record)
    driver.patch(0, pause="why")
    with pytest.raises(FailedPrecondition):
        driver.update(0, stale)
    driver.update(0, commands.conflict_token(driver.record))
    assert not driver.progress.state.paused


@pytest.mark.parametrize(
    ("patch", "error"),
    [
        ({"pause": "a", "unpause": "b"}, InvalidArgument),
        ({"pause": "x" * 10_000}, InvalidArgument),
        ({"trigger_immediately": {"overlap_policy": 99}}, InvalidArgument),
        ({"backfill_request": [{"end_time": {"seconds": 5}}]}, InvalidArgument),
        ({"backfill_request": [{"start_time": {"seconds": 9}, "end_time": {"seconds": 5}}]}, InvalidArgument),
        ({"time_skipping_config": {}}, Unimplemented),
    ],
)
def test_a_bad_patch_is_refused(patch, error):
    with pytest.raises(error):
        Driver().patch(0, **patch)


RESTED = "${schedule.lastScheduledTime == null || run.scheduledTime - schedule.lastScheduledTime >= duration('3m')}"


def test_a_condition_sees_the_last_run_even_among_times_that_are_caught_up_on():
    schedule = Driver("ALLOW_ALL", when=RESTED)
    assert [minute for now in (1, 2, 3, 4) for minute in schedule.at(now)] == [1, 4]
    assert schedule.at(12) == [7, 10]
    assert schedule.info.overlap_skipped == 0


def test_a_time_that_the_condition_rules_out_does_not_cancel_the_open_run():
    schedule = Driver("CANCEL_OTHER", when=RESTED)
    assert schedule.at(1) == [1]
    assert schedule.at(2) == [] and not schedule.progress.waiting


def test_a_condition_can_stop_a_schedule_but_not_its_triggers_and_backfills():
    schedule = Driver(
        "BUFFER_ALL", when="${schedule.failed < 1 && schedule.succeeded < 2 && run.scheduledTime.getMinutes() != 21}"
    )
    for minute, status in ((1, "COMPLETED"), (2, "FAILED")):
        assert schedule.at(minute) == [minute]
        schedule.end(status, **({"failure": {"message": "no"}} if status == "FAILED" else {}))
    assert (schedule.progress.succeeded, schedule.progress.failed) == (1, 1)
    assert schedule.at(5) == []
    schedule.patch(5, trigger_immediately={})
    assert schedule.at(5) == [5]
    backfill = {
        "start_time": {"seconds": 20 * 60},
        "end_time": {"seconds": 22 * 60},
        "overlap_policy": actions.ALLOW_ALL,
    }
    schedule.patch(5, backfill_request=[backfill])
    assert schedule.at(5) == [20, 22]


def test_a_backfill_that_the_condition_empties_takes_bounded_steps():
    schedule = Driver(when="${false}")
    schedule.patch(0, backfill_request=[{"start_time": {"seconds": 60}, "end_time": {"seconds": 10**9}}])
    actions.plan(schedule.record, 0)
    assert schedule.progress.backfills[0].after == 500 * MINUTE


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ("${schedule.lastScheduledTime.getHours() > 1}", "getHours"),
        ("${schedule.failed}", "must be true or false"),
        ("${" + "[1, 2, 3, 4, 5, 6, 7, 8].all(n, " * 4 + "n > 0))))}", "too much work"),
    ],
)
def test_a_condition_that_fails_starts_nothing_and_says_why(when, cause):
    schedule = Driver(when=when)
    assert schedule.at(1) == []
    assert schedule.info.invalid_schedule_error.startswith("The condition failed for 1970-01-01T00:01:00Z")
    assert cause in schedule.info.invalid_schedule_error


@pytest.mark.parametrize("when", ["${input.go}", "yes", ["${true}"], "${" + "1 + " * 500 + "1 > 0}"])
def test_an_invalid_condition_is_refused(when):
    with pytest.raises(InvalidArgument, match="condition is invalid"):
        Driver(when=when)

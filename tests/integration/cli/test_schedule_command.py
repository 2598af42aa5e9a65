"""`perdure schedule`, and the client's calls behind it."""

import asyncio
import json

import pytest

import perdure
from perdure_protocol.calls import schedules as calls
from perdure_protocol.errors import FailedPrecondition
from tests.integration import sample_app
from tests.integration.cli.test_commands import address, cli  # noqa: F401 (fixtures)
from tests.support.processes import wait_until

ON_QUEUE = ("--task-queue", sample_app.QUEUE)


@pytest.fixture
def schedule(cli):  # noqa: F811
    return lambda *arguments, **options: cli("schedule", *arguments, **options)


def described(schedule, id):
    return json.loads(schedule("describe", id, "-o", "json").stdout)


def test_a_schedule_from_its_creation_to_its_deletion(schedule):
    lines = ("--cron", "0 2 29 2 *", "--cron", "30 4 29 2 *", "--time-zone", "Asia/Tokyo")
    created = schedule("create", "leap", "unserved", *ON_QUEUE, *lines, "--when", "${schedule.failed < 3}")
    assert "-02-29T" in created.stderr and "+09:00" in created.stderr
    assert "already exists" in schedule("create", "leap", "other", *ON_QUEUE, "--every", "1h", status=4).stderr
    (row,) = [line for line in schedule("list").stdout.splitlines() if line.startswith("leap")]
    assert "0 2 29 2 *; 30 4 29 2 *" in row and "Active" in row

    assert "is paused" in schedule("pause", "leap", "--reason", "Mainten\x1bance").stderr
    assert schedule("list", "--filter", "TemporalSchedulePaused = true", "-o", "name").stdout == "leap\n"
    run_id = schedule("trigger", "leap").stdout.strip()
    assert "still open" in schedule("trigger", "leap", status=4).stderr
    assert "waits its turn" in schedule("trigger", "leap", "--overlap", "buffer_all").stderr
    text = schedule("describe", "leap").stdout
    for shown in ("${schedule.failed < 3}", "Mainten\\x1bance", "1 started, 1 skipped, 1 waiting", run_id):
        assert shown in text
    assert "is next due" in schedule("resume", "leap").stderr

    schedule("create", "leap", "other", *ON_QUEUE, "--every", "24h", "--paused", "--if-exists", "replace")
    now = described(schedule, "leap")
    assert (now["workflowType"], now["times"], now["when"], now["started"]) == ("other", ["every 1d"], None, 1)
    schedule("delete", "leap")
    assert "leap" in schedule("describe", "leap", status=3).stderr


def test_a_backfill_runs_each_time_once_in_the_schedules_zone(schedule):
    lines = ("--cron", "0 0 * * *", "--cron", "0 0,12 * * *", "--time-zone", "Europe/Paris", "--paused")
    not_one_noon = "${run.scheduledTime != timestamp('2020-01-02T11:00:00Z')}"
    schedule("create", "daily", "unserved", *ON_QUEUE, *lines, "--when", not_one_noon)
    schedule("backfill", "daily", "--from", "2020-01-01", "--to", "2020-01-03", "--overlap", "allow_all")
    wait_until(lambda: described(schedule, "daily")["started"] == 4)
    times = ["2019-12-31T23", "2020-01-01T11", "2020-01-01T23", "2020-01-02T23"]
    assert [run["id"] for run in described(schedule, "daily")["recentRuns"]] == [f"daily-{it}:00:00Z" for it in times]
    schedule("delete", "daily")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("create", "bad", "w", *ON_QUEUE), "Give --cron or --every"),
        (("create", "bad", "w", *ON_QUEUE, "--cron", "61 * * * *"), "minute"),
        (("create", "bad", "w", *ON_QUEUE, "--every", "1h", "--time-zone", "Mars/Olympus"), "Mars/Olympus"),
        (("create", "bad", "w", *ON_QUEUE, "--every", "1h", "--when", "${schedule.faild}"), "schedule.failed?"),
        (("backfill", "bad", "--from", "01/02/2024", "--to", "2024-03-01"), "is not a time such as"),
    ],
)
def test_bad_input_is_refused_with_its_cause(schedule, arguments, cause):
    assert cause in schedule(*arguments, status=2).stderr


def test_a_resources_schedule_can_be_paused_but_not_replaced_or_deleted(address):  # noqa: F811
    async def main():
        async with await perdure.Client.connect(address) as client:
            await client.schedules.create("owned", sample_app.invoice, {}, task_queue="none", cron="@yearly")
            raw = (await client.schedules.describe("owned")).raw
            update = calls.UPDATE_SCHEDULE.request(namespace="default", schedule_id="owned", schedule=raw.schedule)
            update.memo.fields[calls.RESOURCE_MEMO].data = b'""'
            await client.connection.call(calls.UPDATE_SCHEDULE, update)
            with pytest.raises(FailedPrecondition, match="WorkflowSchedule"):
                await client.schedules.delete("owned")
            with pytest.raises(FailedPrecondition, match="WorkflowSchedule"):
                await client.schedules.create("owned", "other", task_queue="none", every=60, if_exists="replace")
            await client.schedules.pause("owned")
            assert (await client.schedules.describe("owned")).paused
            await client.schedules.resume("owned")

    asyncio.run(main())

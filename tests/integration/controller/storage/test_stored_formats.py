"""If one of these fails, fix the engine: users have this data. Do not remake the fixture."""

import pytest

from perdure_cluster.store.format_version import FORMAT_VERSION
from perdure_protocol.calls import schedules
from tests.fixtures.stores import DAY, LARGE, fixture_of, storage_settings, unpack
from tests.integration import workflows as w
from tests.integration.harness import start, until_counted, until_events


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_data_of_every_format_opens_and_goes_on(harness, version):
    await unpack(fixture_of(version), harness)
    client = await harness.start(**storage_settings(harness.directory))
    run = client.handle

    assert await run("packed").result() == [0, 1, 2, 3, 4]
    assert await run("chunked", w.fan_out).result() == b"ba" * (LARGE // 2)
    assert await run("offloaded", w.fan_out).result() == b"ba" * 70_000
    assert await run("closed").purge(dry_run=True) == 3
    assert (await run("archived").describe()).status == "terminated"
    assert await run("active").result() == [0, 1, 2]
    assert await run("backlogged").result() == [0, 1]

    await run("signed").signal(w.message, "later")
    assert await run("signed").result() == ["earlier", "later"]
    for id in ("signed", "archived", "offloaded"):
        found = await run(id).verify()
        assert found.signed_records and not (found.fault or found.unsigned_records)

    await run("parent.child").terminate()
    assert await run("parent").result() == "Terminated"

    latecomer = await start(client, w.turn, "latecomer")
    assert (await run("queued").describe()).queued_by == "WorkflowPolicy/kept:one"
    await run("holder").signal(w.message, None)
    await until_events(run("queued"), "ACTIVITY_TASK_COMPLETED")
    assert (await latecomer.describe()).queued_by

    assert (await run("sleeping").describe()).status == "running"
    harness.skip(3 * DAY)
    assert await run("sleeping").result() == "awake"
    assert await run("buffered").result() == ["during a task"]

    asked = schedules.DESCRIBE_SCHEDULE.request(namespace="default", schedule_id="daily")
    assert (await harness.call(schedules.DESCRIBE_SCHEDULE, asked)).schedule.spec.interval[0].interval.seconds == DAY
    await until_counted(client, "WorkflowType = 'chain'", 3)
    harness.skip(5 * DAY)
    await harness.until_gone("/default/packed/")

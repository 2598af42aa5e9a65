"""Definitions on virtual time: their locks through crashes, and when they report."""

import asyncio
import itertools

import pytest

from tests.simulation.scripted import kill_and_restart, run_script, start_definition


def working(seconds):
    return {"activity": {"name": "work", "input": seconds}}


def times_of(events, attributes):
    return [event.event_time.ToNanoseconds() for event in events if event.HasField(f"{attributes}_event_attributes")]


@pytest.mark.parametrize("crash_at", [0.01, 0.05, 1, 2.1, 4.2])
def test_runs_hold_a_lock_one_at_a_time_through_a_crash(crash_at):
    steps = [{"name": "g", "lock": {"name": "x"}, "steps": [{"name": name, **working(1)} for name in "ab"]}]

    async def script(cluster, client):
        runs = [await start_definition(client, f"run-{number}", steps=steps) for number in range(4)]
        await asyncio.sleep(crash_at)
        kill_and_restart(cluster, cluster.servers[0])
        spans = []
        for run in runs:
            await run.result()
            events = (await run.history()).events
            began, ended = times_of(events, "activity_task_scheduled"), times_of(events, "activity_task_completed")
            spans.append((began[0], ended[-1]))
        assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(sorted(spans)))

    run_script(script)


def test_a_busy_run_reports_with_its_steps_so_that_no_timer_interrupts_it():
    async def script(cluster, client):
        step = {"name": "each", "forEach": {"items": [0] * 20, "parallelism": 1}, **working(0.2)}
        run = await start_definition(client, "busy", steps=[step])
        await run.result()
        events = (await run.history()).events
        assert not times_of(events, "timer_fired")
        reports = times_of(events, "workflow_properties_modified")
        assert len(reports) > 3
        assert max(later - earlier for earlier, later in itertools.pairwise(reports)) < 1.5e9

    run_script(script)

"""Real servers, killed while their schedules fire."""

import contextlib
import sys
from collections import defaultdict
from datetime import timedelta
from itertools import pairwise

import pytest
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleIntervalSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleSpec,
    ScheduleState,
)

from tests.integration.operator.frontend.workflows import QUEUE, listed
from tests.support.etcd import Etcd
from tests.support.processes import Process, eventually, free_port

SCHEDULES = 12
ACTIONS = 5


def every_second(name):
    return Schedule(
        action=ScheduleActionStartWorkflow("Obedient", id=name, task_queue=QUEUE),
        spec=ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=1))]),
        policy=SchedulePolicy(overlap=ScheduleOverlapPolicy.ALLOW_ALL),
        state=ScheduleState(limited_actions=True, remaining_actions=ACTIONS),
    )


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
async def test_every_time_runs_once_though_a_server_is_killed(tmp_path, store):
    with contextlib.ExitStack() as stack:

        def serve(*options):
            address = f"127.0.0.1:{free_port()}"
            command = [sys.executable, "-m", "perdure_cli", "server", "--listen", address, *options]
            return address, stack.enter_context(Process(command, tmp_path / f"{address}.log", ready="Serving on"))

        if store == "etcd":
            url = stack.enter_context(Etcd(tmp_path)).url
            (address, _), (_, victim) = serve("--etcd", url), serve("--etcd", url)
        else:
            address, victim = serve("--data-dir", tmp_path / "data")
        client = await Client.connect(address)
        handles = [await client.create_schedule(f"s{n}", every_second(f"s{n}")) for n in range(SCHEDULES)]

        async def has_acted(handle, times):
            return (await handle.describe()).info.num_actions >= times

        await eventually(lambda: has_acted(handles[-1], 1))
        victim.kill()
        if store == "sqlite":
            victim.start()

        times = defaultdict(list)
        for run in await listed(client, "", SCHEDULES * ACTIONS):
            (name,) = run.search_attributes["TemporalScheduledById"]
            times[name] += run.search_attributes["TemporalScheduledStartTime"]
        for handle in handles:
            gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(sorted(times[handle.id]))]
            assert gaps == [1] * (ACTIONS - 1)
            await eventually(lambda handle=handle: has_acted(handle, ACTIONS))
            assert (await handle.describe()).info.num_actions == ACTIONS

"""Schedule hosts that fail, on a store of their own, starting runs on a real engine that does not."""

import asyncio
import contextlib
import itertools

import pytest
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.store.interface import StoreUnavailable
from perdure_cluster.store.space import SpaceMonitor
from perdure_cluster.store.sqlite import SqliteStore
from perdure_controller.schedules.service import ScheduleService
from perdure_controller.shard.commit_log import CommitLog
from perdure_controller.shard.committer import Committer
from perdure_protocol import calls
from perdure_protocol.calls.schedules import CREATE_SCHEDULE, DESCRIBE_SCHEDULE, PATCH_SCHEDULE
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import Moved, Unavailable
from perdure_protocol.tuning import DEFAULT_TUNING
from perdure_protocol.util.background import Background, retry_forever
from perdure_protocol.util.clock import Clock
from perdure_protocol.util.units import SECOND
from tests.integration.operator.frontend.workflows import QUEUE, listed
from tests.support.hosts import Host, Intercepted
from tests.support.processes import eventually


class StoppedClock(Clock):
    minutes = 0

    def now(self):
        return self.minutes * 60 * SECOND


class ScheduleHost(Host):
    """Every commit of a schedule, and every start, goes through `effect`."""

    def __init__(self, store, name, engine, clock, effect=lambda send: send()):
        async def commit(writes, guards=()):
            if any(b"schedules/" in write.key for write in writes):
                return await effect(lambda: store.commit(writes, guards))
            return await store.commit(writes, guards)

        faulty = Intercepted(store)
        faulty.commit = commit
        super().__init__(faulty, name)
        self.engine, self.effect = engine, effect
        # The committer outlives `background`, which a test stops. With no workflows, it needs no callbacks.
        self.committing = Background()
        log = CommitLog(self.ownership, SpaceMonitor(), DEFAULT_TUNING)
        committer = Committer(None, self.ownership, log, None, None, self.committing, DEFAULT_TUNING)
        self.committing.spawn(committer.run())
        self.schedules = ScheduleService(faulty, committer, self, clock, DEFAULT_TUNING)
        self.handlers = Handlers()
        self.schedules.register(self.handlers)

    async def before_gain(self):
        pass

    async def before_release(self):
        pass

    def gained(self, shards):
        self.schedules.gained(shards)

    def lost(self, shards):
        self.schedules.lost(shards)

    def history(self, namespace, workflow_id):
        return self

    async def call(self, call, request):
        if call is calls.START:
            return await self.effect(lambda: self.engine.call(call, request))
        return await self.engine.call(call, request)

    async def __aexit__(self, *_):
        await self.schedules.close()
        await self.committing.close()
        await super().__aexit__()


def creation(name, overlap, **policies):
    workflow = {
        "workflow_id": name,
        "workflow_type": {"name": "Growing"},
        "task_queue": {"name": QUEUE},
        "input": {"payloads": [{"metadata": {"encoding": b"json/plain"}, "data": b"1"}]},
    }
    schedule = {
        "spec": {"interval": [{"interval": {"seconds": 60}}]},
        "action": {"start_workflow": workflow},
        "policies": {"overlap_policy": f"SCHEDULE_OVERLAP_POLICY_{overlap}", **policies},
    }
    return api.CreateScheduleRequest(namespace="default", schedule_id=name, schedule=schedule, request_id="create")


async def info_of(hosts, name):
    for host in hosts:
        with contextlib.suppress(Moved):
            request = api.DescribeScheduleRequest(namespace="default", schedule_id=name)
            return (await host.handlers.call(DESCRIBE_SCHEDULE, request)).info
    raise Moved("No host holds it yet.")


async def finished(hosts, name, actions):
    info = await retry_forever(lambda: info_of(hosts, name))
    return info.action_count >= actions and not (info.running_workflows or info.buffer_size)


@pytest.fixture
async def store():
    store = SqliteStore(None, None)
    yield store
    await store.close()


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("fault", ["crash", "no answer"])
async def test_each_action_happens_once_whichever_step_fails(server, client, worker, fault, applied):
    for failing_step in itertools.count():
        name, clock, store = f"step-{failing_step}", StoppedClock(), SqliteStore(None, None)
        steps, injected = itertools.count(), asyncio.Event()

        async def effect(send, steps=steps, injected=injected, failing_step=failing_step):
            if next(steps) != failing_step:
                return await send()
            if applied:
                await send()
            injected.set()
            if fault == "crash":
                await asyncio.Event().wait()
            raise StoreUnavailable("No answer came.")

        async def scenario(host, name=name, clock=clock):
            # With one workflow id for all, only the request id stands between a repeated start and a second run.
            create = creation(name, "BUFFER_ALL", keep_original_workflow_id=True)
            await retry_forever(lambda: host.handlers.call(CREATE_SCHEDULE, create))
            clock.minutes = 2
            trigger = api.PatchScheduleRequest(
                namespace="default", schedule_id=name, request_id="trigger", patch={"trigger_immediately": {}}
            )
            await retry_forever(lambda: host.handlers.call(PATCH_SCHEDULE, trigger))
            await eventually(lambda: finished([host], name, 3))

        async with ScheduleHost(store, "first", server.frontend, clock, effect) as host:
            running = host.background.spawn(scenario(host))
            crash = [host.background.spawn(injected.wait())] if fault == "crash" else []
            await asyncio.wait([running, *crash], return_when=asyncio.FIRST_COMPLETED)
        async with ScheduleHost(store, "second", server.frontend, clock) as host:
            await scenario(host)
            assert (await info_of([host], name)).action_count == 3
        await store.close()
        # Each run adds one letter to the last one's result.
        assert await client.get_workflow_handle(name).result() == "xxx"
        if not injected.is_set():
            break
    assert failing_step >= 10
    await listed(client, "", 3 * (failing_step + 1))


async def test_schedules_move_with_their_shards(server, client, store):
    clock, names = StoppedClock(), [f"s{n}" for n in range(20)]
    async with ScheduleHost(store, "first", server.frontend, clock) as first:
        await first.ownership.settled()
        await asyncio.gather(*(first.handlers.call(CREATE_SCHEDULE, creation(name, "ALLOW_ALL")) for name in names))
        clock.minutes = 3
        async with ScheduleHost(store, "second", server.frontend, clock) as second:
            for name in names:
                await eventually(lambda name=name: finished([first, second], name, 3))
            await second.ownership.settled()
            clock.minutes = 5
            await second.ownership.hand_over()
            await first.ownership.hand_over()
    # Nobody asks the last owner about them: it has to find them itself.
    async with ScheduleHost(store, "third", server.frontend, clock) as third:
        await listed(client, "", 100)
        for name in names:
            await eventually(lambda name=name: finished([third], name, 5))
            assert (await info_of([third], name)).action_count == 5


async def test_a_host_that_lost_its_lease_unawares_neither_acts_nor_says_not_found(server, client, store):
    clock = StoppedClock()
    async with ScheduleHost(store, "stale", server.frontend, clock) as stale:
        await stale.ownership.settled()
        await stale.handlers.call(CREATE_SCHEDULE, creation("s", "ALLOW_ALL"))
        # It hears of nothing more, as if frozen, while its keys go.
        await stale.background.close()
        clock.minutes = 1
        for name in ("made elsewhere", "s"):
            with pytest.raises(Unavailable):
                await info_of([stale], name)
    await client.start_workflow("Obedient", id="later", task_queue=QUEUE)
    assert [run.id for run in await listed(client, "", 1)] == ["later"]

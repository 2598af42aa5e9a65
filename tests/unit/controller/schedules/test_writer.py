import asyncio

from perdure_cluster.store.interface import BATCH_BYTES, Put, prefix_range
from perdure_cluster.store.space import SpaceMonitor
from perdure_cluster.store.sqlite import SqliteStore
from perdure_controller.schedules.writer import ScheduleWriter
from perdure_controller.shard.commit_log import CommitLog
from perdure_controller.shard.committer import Committer
from perdure_protocol.tuning import DEFAULT_TUNING
from tests.support.hosts import Host


async def test_changes_that_together_just_fill_a_batch_leave_room_for_the_fence():
    store = SqliteStore(None, None)
    async with Host(store, "a") as host:
        await host.ownership.settled()
        log = CommitLog(host.ownership, SpaceMonitor(), DEFAULT_TUNING)
        committer = Committer(None, host.ownership, log, None, None, host.background, DEFAULT_TUNING)
        host.background.spawn(committer.run())
        writer = ScheduleWriter(committer)
        halves = [Put(key, bytes(BATCH_BYTES // 2 - len(key))) for key in (b"k/1", b"k/2")]

        await asyncio.gather(*(writer.commit([half], lambda: True) for half in halves))

    assert (await store.read([prefix_range(b"k/")]))[0].total == 2
    await store.close()

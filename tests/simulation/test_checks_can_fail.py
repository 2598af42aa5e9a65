"""Each test breaks the engine in one way. Some seed must catch that, and pass once the engine is whole again."""

import asyncio
import contextlib
import re

import pytest

from perdure_cluster.keys import SUMMARIES
from perdure_cluster.ownership.fence import EPOCHS
from perdure_cluster.store.interface import Delete, prefix_range
from perdure_controller.machine import appliers, records, signals
from perdure_controller.queues.log_replay import LogReplayer
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.finished import FinishedRuns
from perdure_controller.storage.log_tail import log_prefix
from perdure_protocol.conversions import duration_ns
from perdure_protocol.errors import Unavailable
from perdure_protocol.util.promise import as_promise
from tests.simulation.run import simulate
from tests.simulation.store import RemoteStore


def remove_the_fence(patch):
    commit = RemoteStore.commit

    def unfenced(store, writes, guards=()):
        if not writes or not all(write.key.startswith(EPOCHS) for write in writes):
            guards = [guard for guard in guards if not guard.key.startswith(EPOCHS)]
        return commit(store, writes, guards)

    patch.setattr(RemoteStore, "commit", unfenced)


def acknowledge_before_the_commit(patch):
    when_durable = Runs.when_durable

    def at_once(runs, workflow, result):
        when_durable(runs, workflow, result)
        return as_promise(asyncio.sleep(0, result))

    patch.setattr(Runs, "when_durable", at_once)


def drop_signal_deduplication(patch):
    patch.setattr(signals, "is_duplicate", lambda run, request_id: False)


def fire_timers_early(patch):
    patch.setattr(appliers, "duration_ns", lambda duration: duration_ns(duration) * 9 // 10)


def leave_a_field_out_of_snapshots(patch):
    snapshot = records.snapshot

    def forgetful(*args):
        record = snapshot(*args)
        record.inheritance.ClearField("start_request_id")
        return record

    patch.setattr(records, "snapshot", forgetful)


def leave_a_key_after_a_purge(patch):
    commit = RemoteStore.commit

    def untidy(store, writes, guards=()):
        kept = [write for write in writes if not (isinstance(write, Delete) and write.key.startswith(SUMMARIES))]
        return commit(store, kept, guards)

    patch.setattr(RemoteStore, "commit", untidy)


def skip_the_tail_at_a_takeover(patch):
    async def only_delete(replayer, host_id):
        await replayer._store.commit([Delete(*prefix_range(log_prefix(host_id))[:2])])

    patch.setattr(LogReplayer, "_replay_dead_host", only_delete)


def delete_a_run_before_the_database_has_it(patch):
    store, under_way = FinishedRuns.store, []

    async def store_quietly(finished, runs):
        with contextlib.suppress(Unavailable):
            await store(finished, runs)

    async def in_the_background(finished, runs):
        under_way.append(asyncio.ensure_future(store_quietly(finished, runs)))
        return set()

    patch.setattr(FinishedRuns, "store", in_the_background)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (remove_the_fence, "was rewritten|two open runs"),
        (acknowledge_before_the_commit, "The signals received|not found for ID|attempts that ran twice"),
        (drop_signal_deduplication, "The signals received"),
        (fire_timers_early, "A timer fired early"),
        (leave_a_field_out_of_snapshots, "The rebuilt `start_request_id`"),
        (leave_a_key_after_a_purge, "A purge left keys"),
        (skip_the_tail_at_a_takeover, "was rewritten"),
        (delete_a_run_before_the_database_has_it, "reached the database after it had left the store"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_is_caught(damage, complaint):
    with pytest.MonkeyPatch.context() as patch:
        damage(patch)
        seed = next((seed for seed in range(400) if re.search(complaint, simulate(seed).violation or "")), None)
    assert seed is not None, "No seed caught it"
    print(f"Caught by seed {seed}")
    assert simulate(seed).violation is None

"""The commands here are those of docs/operations.md."""

import asyncio
import shutil
import subprocess

import pytest

import perdure
from perdure_protocol.util.background import retry_forever
from tests.integration import workflows as w
from tests.integration.harness import finished, start, until_counted, until_events, worker_for
from tests.support.processes import eventually
from tests.support.tools import find_program, require_program
from tests.workload.processes import Server


def run(program, *args):
    subprocess.run([program, *map(str, args)], check=True, capture_output=True)


def back_up(etcd, file):
    run(require_program("etcdctl"), "--endpoints", etcd.url, "snapshot", "save", file)


def restore(etcd, file):
    etcd.kill()
    flags = dict(flag.split("=", 1) for flag in etcd.command if "=" in flag)
    shutil.rmtree(flags["--data-dir"])
    same = ("--name", "--data-dir", "--initial-cluster", "--initial-advertise-peer-urls")
    # etcd 3.4 has no etcdutl, and from 3.6 on etcdctl cannot restore.
    program = find_program("etcdutl") or require_program("etcdctl")
    run(program, "snapshot", "restore", file, *(f"{name}={flags[name]}" for name in same))
    etcd.start()


@pytest.mark.parametrize("hosts", ["stopped", "live"])
async def test_a_restore_takes_every_run_back_to_the_backup(etcd, tmp_path, hosts):
    backup = tmp_path / "backup.db"
    with Server(tmp_path, "--etcd", etcd.url) as server:
        async with await perdure.Client.connect(server.address) as client, worker_for(client):
            closed = await finished(client, w.steps, 2)
            waiting = await start(client, w.collect, 3)
            await waiting.signal(w.message, "before")
            await until_events(waiting, "ACTIVITY_TASK_COMPLETED")
            back_up(etcd, backup)

            await waiting.signal(w.message, "lost")
            await until_events(waiting, "ACTIVITY_TASK_COMPLETED", 2)
            lost = await finished(client, w.steps, 20)
            await client.set_policy("lost", {"taskQueues": [{"name": w.QUEUE, "activitiesPerSecond": 0}]})
            await until_counted(client, "", 3)

            if hosts == "stopped":
                server.kill()
            await asyncio.to_thread(restore, etcd, backup)
            if hosts == "stopped":
                await asyncio.to_thread(server.start)

            await waiting.signal(w.message, "after")
            await waiting.signal(w.message, "last")
            assert await waiting.result() == ["before", "after", "last"]
            assert not (await waiting.verify()).fault
            assert await closed.result() == [0, 1]
            with pytest.raises(perdure.NotFound):
                await lost.describe()
            await until_counted(client, "", 2)


async def test_a_live_host_that_nobody_calls_takes_up_what_a_restore_has_reopened(harness, etcd, tmp_path):
    client = await harness.start(etcd=(etcd.url,), worker=False)
    handle = await start(client, w.steps, 1, id="reopened", timeout=3600)
    back_up(etcd, tmp_path / "backup.db")
    await handle.terminate()

    await asyncio.to_thread(restore, etcd, tmp_path / "backup.db")

    harness.skip(7200)
    await eventually(lambda: retry_forever(lambda: harness.keys("/closed/", "reopened")))
    assert (await handle.describe()).status == "timed_out"

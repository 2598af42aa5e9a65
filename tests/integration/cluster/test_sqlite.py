import sys

import pytest

from perdure_cluster.store.interface import Compacted, Put, prefix_range
from perdure_cluster.store.sqlite import SqliteStore, change_feed
from perdure_protocol.errors import FailedPrecondition
from tests.support.processes import Process

WRITER = """
import asyncio, itertools, pathlib, sys
from perdure_cluster.store.sqlite import SqliteStore
from perdure_cluster.store.interface import Put

async def main():
    store = SqliteStore(pathlib.Path(sys.argv[1]), None)
    await store.commit([Put(b"leased", b"", (await store.lease(3)).id)])
    for n in itertools.count():
        print(await store.commit([Put(b"a/%09d" % n, b""), Put(b"b/%09d" % n, b"")]), f"#{n}.", flush=True)

asyncio.run(main())
"""


async def test_one_process_at_a_time_and_a_killed_one_loses_no_commit(tmp_path):
    path = tmp_path / "new" / "perdure.db"
    with (
        Process([sys.executable, "-c", WRITER, path], tmp_path / "log", ready="#20.") as writer,
        pytest.raises(FailedPrecondition, match="in use by another process"),
    ):
        SqliteStore(path, None)
    acknowledged = writer.output().split("\n")[:-1]

    store = SqliteStore(path, None)
    first, second, leased = await store.read([prefix_range(b"a/"), prefix_range(b"b/"), prefix_range(b"leased")])

    assert first.total == second.total >= len(acknowledged)
    assert leased.total == 0
    assert first.revision > int(acknowledged[-1].split()[0])
    assert path.stat().st_mode & 0o077 == 0
    await store.close()


async def test_lease_ids_are_not_used_again_after_a_restart(tmp_path):
    ids = set()
    for _ in range(3):
        store = SqliteStore(tmp_path / "perdure.db", None)
        ids.add((await store.lease(3)).id)
        await store.close()
    assert len(ids) == 3


def test_a_file_of_another_kind_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("not a database" * 100)
    with pytest.raises(FailedPrecondition, match=r"Cannot open .*notes\.txt"):
        SqliteStore(path, None)
    assert path.read_text() == "not a database" * 100


async def test_a_watch_from_before_the_kept_changes_is_refused(monkeypatch):
    monkeypatch.setattr(change_feed, "MAX_BUFFERED_BYTES", 2500)
    store = SqliteStore(None, None)
    revisions = [await store.commit([Put(b"k", bytes(1000))]) for _ in range(4)]
    assert [change.revision for change in await anext(store.watch(b"k", revisions[1]))] == revisions[2:]
    with pytest.raises(Compacted):
        await anext(store.watch(b"k", revisions[0]))

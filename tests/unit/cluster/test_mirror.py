from perdure_cluster.store.interface import Change
from perdure_cluster.store.mirror import Mirror


def listed(mirror, revision, *items):
    mirror.reset()
    mirror.changed([Change(*item) for item in items])
    mirror.synced(revision)
    return mirror


def test_the_old_copy_serves_until_a_listing_is_complete():
    mirror = listed(Mirror(None, b"", bytes), 5, (b"a", b"1", 2), (b"b", b"1", 3))
    mirror.reset()
    mirror.changed([Change(b"a", b"2", 6)])
    assert mirror.values == {b"a": b"1", b"b": b"1"}
    mirror.synced(7)
    assert mirror.values == {b"a": b"2"}


def test_a_listing_does_not_undo_later_writes_by_this_host():
    mirror = listed(Mirror(None, b"", bytes), 5, (b"deleted", b"1", 2))
    mirror.learn(Change(b"deleted", None, 8))
    mirror.learn(Change(b"added", b"1", 9))
    assert listed(mirror, 7, (b"deleted", b"1", 2)).values == {b"added": b"1"}


def test_a_store_that_was_restored_from_a_backup_is_believed():
    mirror = listed(Mirror(None, b"", bytes), 5, (b"a", b"old", 2))
    mirror.changed([Change(b"a", b"new", 50), Change(b"b", b"new", 50)])
    assert listed(mirror, 9, (b"a", b"old", 2)).values == {b"a": b"old"}

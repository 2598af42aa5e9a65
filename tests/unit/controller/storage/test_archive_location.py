import os

import pytest

from perdure_controller.storage.archive import Archive
from perdure_protocol.errors import FailedPrecondition


@pytest.mark.parametrize("location", ["{}/old runs", "file://{}/old%20runs", "FILE://localhost{}/old%20runs"])
async def test_a_directory_is_flushed_however_it_is_named(tmp_path, monkeypatch, location):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))

    await Archive(location.format(tmp_path)).put("run/history", b"events")

    file = tmp_path / "old runs/run/history"
    assert file.read_bytes() == b"events"
    assert flushed == [each.stat().st_ino for each in (file, file.parent, file.parent.parent)]


@pytest.mark.parametrize("location", ["memory:///", "file://relative/path", "file://[/path"])
def test_a_location_that_would_keep_nothing_is_refused(location):
    with pytest.raises(FailedPrecondition, match="Cannot use the archive"):
        Archive(location)

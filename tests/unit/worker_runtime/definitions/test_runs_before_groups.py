"""Runs of revision 2 that were recorded before the language had groups replay with today's interpreter.

Each history is a serialized `History`, in a folder named after the length at which its run continued as new.
"""

import tarfile
from pathlib import Path

from temporalio.api.history.v1 import History

import perdure
from perdure.definitions import run_limits

ARCHIVE = Path(__file__).parent / "histories" / "v2" / "before-groups.tar.xz"


def test_they_replay(monkeypatch):
    diverged = {}
    with tarfile.open(ARCHIVE) as archive:
        members = archive.getmembers()
        for member in members:
            monkeypatch.setattr(run_limits, "LONG_HISTORY_EVENTS", int(Path(member.name).parent.name))
            try:
                perdure.check_replay(History.FromString(archive.extractfile(member).read()), [])
            except Exception as error:
                diverged[member.name] = str(error)
    assert len(members) > 100
    assert not diverged

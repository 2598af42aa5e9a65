"""A run's local time zone: that of the worker on which it first used local time, recorded in its history."""

import asyncio
import base64
import datetime
import functools
import io
import itertools
import os
import struct
import time
import zlib
import zoneinfo
from pathlib import Path

from perdure.replay.instance import WorkflowInstance

# The zone's TZif data follows, rather than a name: a worker's zone may have none, and workers' databases may differ.
_MARKER = "Local time zone "
# Stored format 1 recorded only the zone's standard and summer offsets.
_OFFSETS_MARKER = "UTC offsets "


def zone_of(run: WorkflowInstance) -> datetime.tzinfo | None:
    """None if the run has recorded no zone and cannot do so now, so that the worker's own applies."""
    for marker in itertools.chain(run.patches, run.recorded_patches):
        if marker.startswith(_MARKER):
            return _zone_in(marker)
        if marker.startswith(_OFFSETS_MARKER):
            return _zone_with_offsets(run, *map(int, marker.removeprefix(_OFFSETS_MARKER).split()))
    if run.replaying:
        return None
    marker = _marker_for(os.environ.get("TZ"))
    if not run.read_only:
        run.patched(marker)
    return _zone_in(marker)


def _zone_with_offsets(run: WorkflowInstance, standard: int, summer: int) -> datetime.tzinfo | None:
    if (standard, summer) == (-time.timezone, -time.altzone):
        return None
    if standard != summer:
        run.loop.refuse(
            "read the local time in a time zone other than the one that it was first run in",
            f"The history gives only that zone's offsets, {standard / 3600:+g} and {summer / 3600:+g} hours. "
            "Give this worker the same TZ.",
        )
    return datetime.timezone(datetime.timedelta(seconds=standard))


@functools.lru_cache
def _zone_in(marker: str) -> datetime.tzinfo:
    data = zlib.decompress(base64.b64decode(marker.removeprefix(_MARKER)))
    return zoneinfo.ZoneInfo.from_file(io.BytesIO(data))


@functools.lru_cache
def _marker_for(setting: str | None) -> str:
    loop = asyncio._get_running_loop()
    # With no workflow loop running, files may be read.
    asyncio._set_running_loop(None)
    try:
        data = _tzif_for(setting)
    finally:
        asyncio._set_running_loop(loop)
    return _MARKER + base64.b64encode(zlib.compress(data)).decode()


def _tzif_for(setting: str | None) -> bytes:
    """Reads TZ as the C library does: a file, or else a POSIX rule such as `CET-1CEST,M3.5.0,M10.5.0/3`."""
    name = "/etc/localtime" if setting is None else setting.removeprefix(":")
    for directory in (os.environ.get("TZDIR", "/usr/share/zoneinfo"), *zoneinfo.TZPATH):
        if (path := Path(directory, name)).is_file():
            return path.read_bytes()
    try:
        data = _tzif_of_rule(name)
        zoneinfo.ZoneInfo.from_file(io.BytesIO(data))
    except ValueError:
        return _tzif_of_rule("")
    return data


def _tzif_of_rule(rule: str) -> bytes:
    """TZif version 2 with no transitions, so that the rule at its end applies at all times. With none, it is UTC."""
    header = b"TZif2" + bytes(15) + struct.pack(">6l", 0, 0, 0, 0, 1, 4)
    utc = struct.pack(">lBB", 0, 0, 0) + b"UTC\0"
    return 2 * (header + utc) + f"\n{rule}\n".encode()

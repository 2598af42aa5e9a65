"""The standard functions that use the process's time zone, which in a workflow use the run's."""

import datetime
import math
import re
import time
from collections.abc import Sequence
from typing import Any

from perdure.replay.determinism.clocks import DATE, DATETIME, class_of, or_now
from perdure.replay.determinism.patching import Function, Patches
from perdure.replay.determinism.wrappers import current_run, deterministic
from perdure.replay.determinism.zones import zone_of
from perdure.replay.instance import WorkflowInstance

_HOUR = datetime.timedelta(hours=1)


def _zone() -> datetime.tzinfo | None:
    run = current_run()
    return zone_of(run) if run else None


def _datetime_from_timestamp(original: Function, timestamp: float, tz: datetime.tzinfo | None = None) -> Any:
    if tz is None and (zone := _zone()):
        return original(timestamp, zone).replace(tzinfo=None)
    return original(timestamp, tz)


def _date_from_timestamp(original: Function, timestamp: float) -> Any:
    if zone := _zone():
        local = datetime.datetime.fromtimestamp(math.floor(timestamp), zone)
        return class_of(original)(local.year, local.month, local.day)
    return original(timestamp)


def _timestamp(original: Function, moment: datetime.datetime) -> Any:
    if moment.tzinfo is None and (zone := _zone()):
        moment = moment.replace(tzinfo=zone)
    return original(moment)


def _astimezone(original: Function, moment: datetime.datetime, tz: datetime.tzinfo | None = None) -> Any:
    if moment.tzinfo is None and (zone := _zone()):
        moment = moment.replace(tzinfo=zone)
    if tz is None and (zone := _zone()):
        # As outside a workflow, the result has the fixed offset that the zone has at that moment.
        local = original(original(moment, datetime.UTC), zone)
        tz = datetime.timezone(local.utcoffset(), local.tzname())
    return original(moment, tz)


def _localtime(run: WorkflowInstance, original: Function, seconds: float | None = None) -> Any:
    seconds = or_now(run, seconds)
    if (zone := zone_of(run)) is None:
        return original(seconds)
    local = datetime.datetime.fromtimestamp(math.floor(seconds), zone)
    offset = local.utcoffset() or datetime.timedelta()
    return time.struct_time(
        (*local.timetuple()[:8], int(bool(local.dst())), local.tzname(), int(offset.total_seconds()))
    )


def _mktime(run: WorkflowInstance, original: Function, fields: Sequence[int]) -> Any:
    if (zone := zone_of(run)) is None:
        return original(fields)
    year, month, day, hour, minute, second, _, _, is_dst = fields
    # A field that is out of range carries into the next.
    years, month_index = divmod(month - 1, 12)
    local = datetime.datetime(year + years, month_index + 1, 1, tzinfo=zone)
    local += datetime.timedelta(days=day - 1, hours=hour, minutes=minute, seconds=second)
    for candidate in (local, local.replace(fold=1)):
        if is_dst < 0 or bool(candidate.dst()) == bool(is_dst):
            return candidate.timestamp()
    # The flag overrides the zone's rules.
    return local.timestamp() + (local.dst() or -_HOUR).total_seconds()


def _strftime(run: WorkflowInstance, original: Function, pattern: str, moment: Any = None) -> Any:
    moment = moment or time.localtime()
    # The C library would work out %s, the seconds since the epoch, in the process's zone.
    pattern = re.sub("%.", lambda code: str(int(time.mktime(moment))) if code[0] == "%s" else code[0], pattern)
    return original(pattern, moment)


PATCHES: Patches = {
    (DATE, "fromtimestamp"): _date_from_timestamp,
    (DATETIME, "fromtimestamp"): _datetime_from_timestamp,
    (DATETIME, "timestamp"): _timestamp,
    (DATETIME, "astimezone"): _astimezone,
    (time, "localtime"): deterministic(_localtime),
    (time, "mktime"): deterministic(_mktime),
    (time, "strftime"): deterministic(_strftime),
    (time, "asctime"): deterministic(lambda run, original, moment=None: original(moment or time.localtime())),
    (time, "ctime"): deterministic(lambda run, original, seconds=None: time.asctime(time.localtime(seconds))),
}

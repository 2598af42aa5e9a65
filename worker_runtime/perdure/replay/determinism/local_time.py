"""The standard functions that use the process's time zone, which in a workflow use the run's."""

import datetime
import math
import re
import time
from collections.abc import Sequence
from typing import Any

from perdure.replay.determinism.clocks import builtin_type, class_of, or_now
from perdure.replay.determinism.patching import Function, Patches
from perdure.replay.determinism.wrappers import current_run, recorded
from perdure.replay.determinism.zones import zone_of
from perdure.replay.instance import WorkflowInstance

_HOUR = datetime.timedelta(hours=1)


def _zone() -> datetime.tzinfo | None:
    run = current_run()
    return zone_of(run) if run else None


def _datetime_from_timestamp(outside: Function, timestamp: float, tz: datetime.tzinfo | None = None) -> Any:
    if tz is None and (zone := _zone()):
        return outside(timestamp, zone).replace(tzinfo=None)
    return outside(timestamp, tz)


def _date_from_timestamp(outside: Function, timestamp: float) -> Any:
    if zone := _zone():
        local = datetime.datetime.fromtimestamp(math.floor(timestamp), zone)
        return class_of(outside)(local.year, local.month, local.day)
    return outside(timestamp)


def _timestamp(outside: Function, moment: datetime.datetime) -> Any:
    if moment.tzinfo is None and (zone := _zone()):
        moment = moment.replace(tzinfo=zone)
    return outside(moment)


def _astimezone(outside: Function, moment: datetime.datetime, tz: datetime.tzinfo | None = None) -> Any:
    if moment.tzinfo is None and (zone := _zone()):
        moment = moment.replace(tzinfo=zone)
    if tz is None and (zone := _zone()):
        # As outside a workflow, the result has the fixed offset that the zone has at that moment.
        local = outside(outside(moment, datetime.UTC), zone)
        tz = datetime.timezone(local.utcoffset(), local.tzname())
    return outside(moment, tz)


def _localtime(run: WorkflowInstance, outside: Function, seconds: float | None = None) -> Any:
    seconds = or_now(run, seconds)
    if (zone := zone_of(run)) is None:
        return outside(seconds)
    local = datetime.datetime.fromtimestamp(math.floor(seconds), zone)
    offset = local.utcoffset() or datetime.timedelta()
    return time.struct_time(
        (*local.timetuple()[:8], int(bool(local.dst())), local.tzname(), int(offset.total_seconds()))
    )


def _mktime(run: WorkflowInstance, outside: Function, fields: Sequence[int]) -> Any:
    if (zone := zone_of(run)) is None:
        return outside(fields)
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


def _strftime(run: WorkflowInstance, outside: Function, pattern: str, moment: Any = None) -> Any:
    moment = moment or time.localtime()
    # The C library would work out %s, the seconds since the epoch, in the process's zone.
    pattern = re.sub("%.", lambda code: str(int(time.mktime(moment))) if code[0] == "%s" else code[0], pattern)
    return outside(pattern, moment)


_DATE, _DATETIME = builtin_type(datetime.date), builtin_type(datetime.datetime)

PATCHES: Patches = {
    (_DATE, "fromtimestamp"): _date_from_timestamp,
    (_DATETIME, "fromtimestamp"): _datetime_from_timestamp,
    (_DATETIME, "timestamp"): _timestamp,
    (_DATETIME, "astimezone"): _astimezone,
    (time, "localtime"): recorded(_localtime),
    (time, "mktime"): recorded(_mktime),
    (time, "strftime"): recorded(_strftime),
    (time, "asctime"): recorded(lambda run, outside, moment=None: outside(moment or time.localtime())),
    (time, "ctime"): recorded(lambda run, outside, seconds=None: time.asctime(time.localtime(seconds))),
}

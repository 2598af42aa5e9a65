"""When a cron expression next matches the clock of a time zone."""

import re
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from perdure_protocol.errors import InvalidArgument
from perdure_protocol.limits import NAME_BYTES
from perdure_protocol.util.cron_fields import standard_fields
from perdure_protocol.util.go_duration import parse_go_duration
from perdure_protocol.util.units import SECOND

NAMED = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


def next_cron_time(expression: str, after: int) -> int:
    """The first time later than `after` in a workflow's cron schedule, in nanoseconds since the epoch."""
    try:
        return _next_second(expression, after // SECOND) * SECOND
    except (CronSimError, ValueError) as error:
        raise InvalidArgument(f"invalid CronSchedule {expression[:100]!r}: {error}.") from None


def _next_second(expression: str, after: int) -> int:
    if len(expression) > NAME_BYTES:
        raise ValueError(f"it is over {NAME_BYTES} characters long")
    zone_name, text = split_zone(expression)
    zone = zone_named(zone_name)
    if text.startswith("@every "):
        return after + max(parse_go_duration(text.removeprefix("@every").strip()) // SECOND, 1)
    fields = standard_fields(NAMED.get(text, text))
    if len(fields) != 5:
        raise ValueError("it needs five fields: minute, hour, day of month, month and day of week")
    found = next_match(" ".join(fields), zone, after)
    if found is None:
        raise ValueError("no time matches it")
    return found


def split_zone(expression: str) -> tuple[str, str]:
    """The zone in an expression's CRON_TZ= or TZ= prefix, if it has one, and the rest."""
    prefixed = re.fullmatch(r"(?:CRON_)?TZ=(\S+)\s+(.*)", expression.strip())
    return (prefixed[1], prefixed[2]) if prefixed else ("", expression.strip())


def zone_named(name: str) -> tzinfo:
    """Raises ValueError."""
    try:
        return ZoneInfo(name) if name else UTC
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"the time zone {name[:100]!r} is unknown") from None


# Many schedules share an expression, and each asks for its next few times at every action.
@lru_cache(maxsize=4096)
def next_match(fields: str, zone: tzinfo, after: int) -> int | None:
    """The first second later than `after` at which the zone's clock shows a matching time.

    As for Temporal's cron workflows, a time that a clock change skips never matches, and one it repeats matches twice.
    """
    local = datetime.fromtimestamp(after, zone)
    wall = local.replace(tzinfo=None, fold=0)
    starts = [wall]
    repeat = local.replace(fold=1).timestamp()
    if repeat > after:
        # The clock is about to go back, so times that it has just shown are still to come.
        starts.append(wall - (datetime.fromtimestamp(repeat, UTC) - local))
    found = [_first_occurrence(fields, zone, start, after) for start in starts]
    return min((second for second in found if second is not None), default=None)


def _first_occurrence(fields: str, zone: tzinfo, start: datetime, after: int) -> int | None:
    for wall in CronSim(fields, start):
        for fold in (0, 1):
            second = int(wall.replace(tzinfo=zone, fold=fold).timestamp())
            if second > after and datetime.fromtimestamp(second, zone).replace(tzinfo=None) == wall:
                return second
    return None

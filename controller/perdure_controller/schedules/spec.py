"""Checks a schedule's spec, and rewrites its cron strings and calendar strings as structured calendars."""

import io
import re
import struct
from datetime import tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

from temporalio.api.schedule.v1 import CalendarSpec, Range, ScheduleSpec, StructuredCalendarSpec

from perdure_controller.machine.cron import NAMED, split_zone, zone_named
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.util.go_duration import parse_go_duration
from perdure_protocol.util.units import SECOND

LAST_YEAR = 2100
MAX_RULES = 100
MAX_EXCLUSIONS = 1000


class _Field(NamedTuple):
    minimum: int
    maximum: int
    default: str
    names: str = ""


# In the order of a seven-field cron string.
FIELDS = {
    "second": _Field(0, 59, "0"),
    "minute": _Field(0, 59, "0"),
    "hour": _Field(0, 23, "0"),
    "day_of_month": _Field(1, 31, "*"),
    "month": _Field(
        1, 12, "*", "january february march april may june july august september october november december"
    ),
    "day_of_week": _Field(0, 6, "*", "sunday monday tuesday wednesday thursday friday saturday"),
    "year": _Field(2000, LAST_YEAR, "*"),
}


def canonical(given: ScheduleSpec) -> ScheduleSpec:
    """The spec with only structured calendars and intervals, as Describe shows it."""
    spec = ScheduleSpec()
    spec.CopyFrom(given)
    try:
        spec.structured_calendar.extend(map(_structured, given.calendar))
        spec.exclude_structured_calendar.extend(map(_structured, given.exclude_calendar))
        _add_cron_strings(spec)
        del spec.calendar[:], spec.exclude_calendar[:], spec.cron_string[:]
        _complete_ranges(spec)
        _check(spec)
    except ValueError as error:
        raise InvalidArgument(f"Invalid schedule spec: {error}.") from None
    return spec


def zone_of(spec: ScheduleSpec) -> tzinfo:
    if not spec.timezone_data:
        return zone_named(spec.timezone_name)
    try:
        return ZoneInfo.from_file(_StrictReader(spec.timezone_data))
    except (ValueError, IndexError, AssertionError, OverflowError, struct.error):
        raise ValueError("timezone_data is not a whole TZif file") from None


class _StrictReader(io.BytesIO):
    """zoneinfo would read for ever if the newline that ends the data were missing."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if size and not data:
            raise ValueError("the data ends too soon")
        return data


def _add_cron_strings(spec: ScheduleSpec) -> None:
    zones = {split_zone(text)[0] for text in spec.cron_string}
    if len(zones) > 1:
        raise ValueError("the cron strings name different time zones")
    if zone := "".join(zones):
        if spec.timezone_data or spec.timezone_name not in ("", zone):
            raise ValueError("the cron string and the spec name different time zones")
        spec.timezone_name = zone
    for whole in spec.cron_string:
        text, _, comment = (part.strip() for part in split_zone(whole)[1].partition("#"))
        if text.startswith("@every "):
            every, _, phase = text.removeprefix("@every").strip().partition("/")
            interval = spec.interval.add()
            interval.interval.FromNanoseconds(parse_go_duration(every))
            if phase:
                interval.phase.FromNanoseconds(parse_go_duration(phase))
            continue
        fields = NAMED.get(text, text).split()
        if not 5 <= len(fields) <= 7:
            raise ValueError(f"the cron string {whole[:100]!r} does not have 5 to 7 fields")
        names = list(FIELDS)[0 if len(fields) == 7 else 1 :]
        calendar = CalendarSpec(comment=comment, **dict(zip(names, fields, strict=False)))
        spec.structured_calendar.append(_structured(calendar))


def _structured(calendar: CalendarSpec) -> StructuredCalendarSpec:
    structured = StructuredCalendarSpec(comment=calendar.comment)
    for name, field in FIELDS.items():
        text = getattr(calendar, name).strip() or field.default
        # An empty list of ranges means every year.
        if (name, text) != ("year", "*"):
            for term in text.split(","):
                getattr(structured, name).extend(_ranges(name, term.strip()))
    return structured


def _ranges(name: str, term: str) -> list[Range]:
    parts = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/([1-9][0-9]{0,8}))?", term)
    if not parts:
        raise ValueError(f"{term[:100]!r} in {name} is not a value, a range or *, with or without a /step")
    first, last, step = parts[1], parts[2], int(parts[3] or 1)
    field = FIELDS[name]
    # Sunday is 7 as well as 0.
    maximum = 7 if name == "day_of_week" else field.maximum
    start = _number(name, first, maximum) if first else field.minimum
    is_single_value = first and not parts[3]
    default_end = start if is_single_value else maximum
    end = _number(name, last, maximum) if last else default_end
    if end < start:
        raise ValueError(f"{term[:100]!r} in {name} ends before it starts")
    ranges = []
    if end > field.maximum:
        if start and end in range(start, end + 1, step):
            ranges.append(Range(start=0))
        end = field.maximum
    if start <= end:
        ranges.append(Range(start=start, end=end, step=step))
    return ranges


def _number(name: str, word: str, maximum: int) -> int:
    field = FIELDS[name]
    if word.isdecimal():
        if len(word) < 10 and field.minimum <= int(word) <= maximum:
            return int(word)
    elif len(word) >= (3 if name == "month" else 2):
        for number, spelled in enumerate(field.names.split(), field.minimum):
            if spelled.startswith(word.lower()):
                return number
    raise ValueError(f"{word[:100]!r} in {name} is not in the range {field.minimum}-{maximum}")


def _complete_ranges(spec: ScheduleSpec) -> None:
    for calendar in (*spec.structured_calendar, *spec.exclude_structured_calendar):
        for name, (minimum, maximum, *_) in FIELDS.items():
            for each in getattr(calendar, name):
                each.end, each.step = each.end or each.start, each.step or 1
                if not minimum <= each.start <= each.end <= maximum or each.step < 0:
                    raise ValueError(f"{name} needs a rising range within {minimum}-{maximum}, and no negative step")


def _check(spec: ScheduleSpec) -> None:
    if len(spec.structured_calendar) + len(spec.interval) > MAX_RULES:
        raise ValueError(f"it has more than {MAX_RULES} calendars and intervals")
    if len(spec.exclude_structured_calendar) > MAX_EXCLUSIONS:
        raise ValueError(f"it has more than {MAX_EXCLUSIONS} exclusions")
    for interval in spec.interval:
        every, phase = interval.interval.ToNanoseconds(), interval.phase.ToNanoseconds()
        if every < SECOND:
            raise ValueError("an interval is shorter than a second")
        if not 0 <= phase < every:
            raise ValueError("an interval's offset is negative, or not less than the interval")
    if spec.jitter.ToNanoseconds() < 0:
        raise ValueError("the jitter is negative")
    zone_of(spec)

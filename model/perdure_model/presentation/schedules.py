"""A schedule's spec as lines of text."""

from collections.abc import Sequence

from temporalio.api.schedule.v1 import Range, ScheduleSpec

from perdure_model.presentation.durations import format_duration
from perdure_protocol.conversions import nanos


def spec_lines(spec: ScheduleSpec) -> list[str]:
    """Calendars are stored as ranges, and shown as cron lines."""
    rules = [f"every {format_duration(nanos(each.interval))}" for each in spec.interval]
    for each in spec.structured_calendar:
        fields = [(each.minute, 0, 59), (each.hour, 0, 23), (each.day_of_month, 1, 31), (each.month, 1, 12)]
        line = " ".join(_cron_field(*field) for field in [*fields, (each.day_of_week, 0, 6)])
        second = _cron_field(each.second, 0, 59)
        if second != "0":
            line += f" at second {second}"
        rules.append(f"{line} in {_cron_field(each.year, 0, 0)}" if each.year else line)
    return rules


def _cron_field(ranges: Sequence[Range], minimum: int, maximum: int) -> str:
    def format_range(part: Range) -> str:
        if part.end <= part.start:
            return str(part.start)
        extent = "*" if part.start == minimum and part.end >= maximum else f"{part.start}-{part.end}"
        return f"{extent}/{part.step}" if part.step > 1 else extent

    return ",".join(map(format_range, ranges)) or "-"

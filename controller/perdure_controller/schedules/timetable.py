"""Computes the times that match a schedule's spec."""

import hashlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, time, timedelta, tzinfo
from functools import cached_property, partial
from typing import NamedTuple

from cronsim import CronSimError
from temporalio.api.schedule.v1 import IntervalSpec, ScheduleSpec, StructuredCalendarSpec

from perdure_controller.machine.cron import next_match
from perdure_controller.schedules.spec import FIELDS, LAST_YEAR, zone_of
from perdure_protocol.util.units import SECOND

# Within this file, times are whole seconds since the epoch. This one is later than any in a spec.
_NEVER = int(datetime(LAST_YEAR + 1, 1, 1, tzinfo=UTC).timestamp())
END_OF_TIME = _NEVER * SECOND

_EFFORT_BETWEEN_CHECKPOINTS = 50_000
_EFFORT_OF_A_RULE = 25


class Occurrence(NamedTuple):
    """In nanoseconds since the epoch."""

    nominal: int
    # With jitter.
    due: int
    # Not a time to act: the search has skipped many excluded times, and gives its caller a chance to stop.
    is_checkpoint: bool = False


class Timetable:
    def __init__(self, spec: ScheduleSpec, seed: str) -> None:
        """The spec is canonical. The seed fixes the jitter, so that every host works out the same times."""
        self._zone = zone_of(spec)
        self._rules: list[Callable[[int], int]] = [
            *(_Calendar(calendar, self._zone).next for calendar in spec.structured_calendar),
            *(partial(_next_of_interval, interval) for interval in spec.interval),
        ]
        self._exclusions = [_Calendar(calendar, self._zone) for calendar in spec.exclude_structured_calendar]
        self._first = spec.start_time.seconds
        self._last = min(spec.end_time.seconds if spec.HasField("end_time") else _NEVER, _NEVER - 1)
        self._jitter_ms = spec.jitter.ToMilliseconds()
        self._seed = seed

    def after(self, nanoseconds: int) -> Iterator[Occurrence]:
        """The occurrences whose nominal time is later, in order."""
        upcoming = [-1] * len(self._rules)
        effort = 0

        def following(second: int) -> int:
            nonlocal effort
            for index, rule in enumerate(self._rules):
                if upcoming[index] <= second:
                    upcoming[index] = rule(second)
                    effort += _EFFORT_OF_A_RULE
            return min(upcoming, default=_NEVER)

        position = max(nanoseconds // SECOND, self._first - 1, 0)
        while position < self._last and (nominal := following(position)) <= self._last:
            if excluded_until := self._excluded_until(nominal):
                position = excluded_until - 1
                effort += len(self._exclusions)
                if effort >= _EFFORT_BETWEEN_CHECKPOINTS:
                    effort = 0
                    yield Occurrence(position * SECOND, position * SECOND, is_checkpoint=True)
            else:
                position, effort = nominal, 0
                jitter = self._jitter(nominal, following(nominal)) if self._jitter_ms else 0
                yield Occurrence(nominal * SECOND, nominal * SECOND + jitter)

    def _excluded_until(self, second: int) -> int:
        """The end of a span of excluded seconds that begins at this one, or 0 if this one is not excluded."""
        if not self._exclusions:
            return 0
        local = datetime.fromtimestamp(second, self._zone)
        return max((each.matches_until(local) for each in self._exclusions if each.matches(local)), default=0)

    def _jitter(self, nominal: int, following: int) -> int:
        # Less than the gap, so that actions keep their order.
        max_ms = min(self._jitter_ms, (following - nominal) * 1000)
        digest = hashlib.sha256(f"{self._seed}/{nominal}".encode()).digest()
        return int.from_bytes(digest[:8]) % max_ms * 1_000_000


def _next_of_interval(interval: IntervalSpec, after: int) -> int:
    every, phase = interval.interval.seconds, interval.phase.seconds
    return after + every - (after - phase) % every


class _Calendar:
    def __init__(self, calendar: StructuredCalendarSpec, zone: tzinfo) -> None:
        self._zone = zone
        self._seconds, self._minutes, self._hours, self._days, self._months, self._weekdays, years = (
            {value for each in getattr(calendar, name) for value in range(each.start, each.end + 1, each.step)}
            for name in FIELDS
        )
        self._years = years or range(1970, LAST_YEAR + 1)

    def matches(self, local: datetime) -> bool:
        return (
            local.day in self._days
            and local.month in self._months
            and local.hour in self._hours
            and local.minute in self._minutes
            and local.second in self._seconds
            and local.year in self._years
            and local.isoweekday() % 7 in self._weekdays
        )

    def matches_until(self, local: datetime) -> int:
        """For a time that matches: the end of its day, hour or minute if all of that matches too."""
        second = int(local.timestamp())
        if len(self._seconds) < 60:
            return second + 1
        if len(self._minutes) < 60:
            return second + 60 - local.second
        if len(self._hours) < 24:
            return second + 3600 - local.minute * 60 - local.second
        return self._end_of_day(local)

    @cached_property
    def _cron(self) -> str:
        """Matches every time that the calendar does, and maybe more. Empty if the calendar has an empty field."""
        # Cron takes either day field where a calendar takes both, so with both it is given only the day of the month.
        days = (_listed(self._days), "*") if len(self._days) < 31 else ("*", _listed(self._weekdays))
        fields = (*map(_listed, (self._seconds, self._minutes, self._hours)), days[0], _listed(self._months), days[1])
        return " ".join(fields) if all(fields) and self._weekdays else ""

    def next(self, after: int) -> int:
        if not self._cron:
            return _NEVER
        while True:
            try:
                found = next_match(self._cron, self._zone, after)
            except CronSimError:  # The 30th of February
                return _NEVER
            if found is None:
                return _NEVER
            local = datetime.fromtimestamp(found, self._zone)
            if self.matches(local):
                if not self._is_skipped_repeat(local):
                    return found
                # The rest of a skipped minute is skipped too, unless this is the one time that ran earlier.
                after = found if local.fold else found + 59 - local.second
            elif local.year in self._years:
                after = self._end_of_day(local) - 1
            elif year := min((year for year in self._years if year > local.year), default=0):
                after = int(datetime(year, 1, 1, tzinfo=self._zone).timestamp()) - 1
            else:
                return _NEVER

    def _is_skipped_repeat(self, local: datetime) -> bool:
        """For a time that the clock shows twice, whether Temporal's schedules leave this occurrence out.

        West of UTC they run both, and elsewhere one. That is the second, but for the first match in an hour whose
        previous hour is in the calendar too.
        """
        earlier, later = local.replace(fold=0).utcoffset(), local.replace(fold=1).utcoffset()
        if earlier == later or later is None or later < timedelta():
            return False
        opens_hour = (local.minute, local.second) == (min(self._minutes), min(self._seconds))
        runs_first = opens_hour and local.hour - 1 in self._hours
        return local.fold == (1 if runs_first else 0)

    def _end_of_day(self, local: datetime) -> int:
        midnight = datetime.combine(local.date() + timedelta(days=1), time(), self._zone)
        return int(max(midnight.timestamp(), local.timestamp() + 1))


def _listed(values: set[int]) -> str:
    return ",".join(map(str, sorted(values)))

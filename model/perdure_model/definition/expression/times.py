"""Timestamps and durations, to the nanosecond."""

import functools
import io
import pkgutil
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Self
from zoneinfo import ZoneInfo

from perdure_model.definition.expression.meter import ExpressionError
from perdure_protocol.util.go_duration import parse_go_duration
from perdure_protocol.util.units import SECOND

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
# The years 1 to 9999.
_TIMESTAMP_RANGE = range(-62_135_596_800 * SECOND, 253_402_300_800 * SECOND)
_DURATION_RANGE = range(-(2**63), 2**63)
_HOURS_AND_MINUTES = r"([01][0-9]|2[0-3]):([0-5][0-9])"
_OFFSET = re.compile(rf"([-+]?){_HOURS_AND_MINUTES}")
_RFC_3339 = re.compile(
    r"(?P<seconds>[0-9]{4}-[0-9]{2}-[0-9]{2}[T ]" + _HOURS_AND_MINUTES + r":[0-9]{2})"
    r"(?:\.(?P<fraction>[0-9]{1,9})0*)?"
    rf"(?P<offset>Z|[-+]{_HOURS_AND_MINUTES})"
)


@dataclass(frozen=True, slots=True, order=True)
class Timestamp:
    # Since the Unix epoch.
    nanoseconds: int

    def __post_init__(self) -> None:
        if self.nanoseconds not in _TIMESTAMP_RANGE:
            raise ExpressionError("overflow: a timestamp must be in the years 1 to 9999")

    @classmethod
    def from_datetime(cls, moment: datetime) -> Self:
        return cls((moment - _EPOCH) // _MICROSECOND * 1000)

    @classmethod
    def parse(cls, text: str) -> Self:
        error = ExpressionError(f"{text!r:.80} is not an RFC 3339 time such as 2030-01-31T09:00:00Z")
        if not (found := _RFC_3339.fullmatch(text.upper())):
            raise error
        try:
            moment = datetime.fromisoformat(found["seconds"] + found["offset"])
        except ValueError:
            raise error from None
        fraction = int((found["fraction"] or "").ljust(9, "0"))
        return cls(cls.from_datetime(moment).nanoseconds + fraction)

    def in_zone(self, zone: str | None = None) -> datetime:
        moment = _EPOCH + self.nanoseconds // 1000 * _MICROSECOND
        return moment if zone is None else moment.astimezone(_time_zone(zone))

    def __str__(self) -> str:
        moment = self.in_zone().replace(tzinfo=None)
        if below_microsecond := self.nanoseconds % 1000:
            return f"{moment.isoformat(timespec='microseconds')}{below_microsecond:03}Z"
        return f"{moment.isoformat()}Z"


@dataclass(frozen=True, slots=True, order=True)
class Duration:
    nanoseconds: int

    def __post_init__(self) -> None:
        if self.nanoseconds not in _DURATION_RANGE:
            raise ExpressionError("overflow: a duration may be at most 292 years long")

    @classmethod
    def parse(cls, text: str) -> Self:
        unsigned = text[1:] if text.startswith(("-", "+")) else text
        if unsigned == "0":
            return cls(0)
        try:
            length = parse_go_duration(unsigned)
        except ValueError as error:
            raise ExpressionError(str(error)) from None
        if "d" in unsigned:
            raise ExpressionError(f"{text!r:.80} is not a duration: CEL has no unit for days, so write 24h")
        return cls(-length if text.startswith("-") else length)

    def __str__(self) -> str:
        seconds, fraction = divmod(abs(self.nanoseconds), SECOND)
        number = f"{seconds}.{fraction:09}".rstrip("0").removesuffix(".")
        return f"-{number}s" if self.nanoseconds < 0 else f"{number}s"


@functools.lru_cache(1024)
def _time_zone(name: str) -> tzinfo:
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups()
        length = timedelta(hours=int(hours), minutes=int(minutes))
        return timezone(-length if sign == "-" else length)
    if name not in _zone_names():
        raise ExpressionError(f"{name!r:.80} is not a time zone such as Europe/Paris or +01:00")
    return ZoneInfo.from_file(io.BytesIO(_tzdata(f"zoneinfo/{name}")))


@functools.cache
def _zone_names() -> frozenset[str]:
    return frozenset(_tzdata("zones").decode().split())


def _tzdata(path: str) -> bytes:
    """Reads from the tzdata package, since the system's zones differ between workers."""
    data = pkgutil.get_data("tzdata", path)
    assert data is not None
    return data

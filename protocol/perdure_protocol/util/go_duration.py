"""Durations as CEL and Temporal's cron strings and filters spell them, such as 1h30m."""

import re
from decimal import Decimal

from perdure_protocol.util.clock import SECOND

_UNITS = {
    "ns": 1,
    "us": 1000,
    "µs": 1000,
    "\N{GREEK SMALL LETTER MU}s": 1000,
    "ms": 1_000_000,
    "s": SECOND,
    "m": 60 * SECOND,
    "h": 3600 * SECOND,
    "d": 86_400 * SECOND,
}
_TERM = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]{{0,19}})?|\.[0-9]{{1,19}})({'|'.join(_UNITS)})")


def parse_go_duration(text: str) -> int:
    """Raises ValueError."""
    if not re.fullmatch(f"(?:{_TERM.pattern})+", text):
        raise ValueError(f"{text[:100]!r} is not a duration such as 90s or 1h30m")
    total = int(sum(Decimal(number) * _UNITS[unit] for number, unit in _TERM.findall(text)))
    if total >= 2**63:
        raise ValueError(f"{text[:100]!r} is too long a duration")
    return total

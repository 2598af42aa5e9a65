"""The grammar of every duration, such as 1h30m: Go's, without a sign and with `d` for days.

Flags, filters and cron strings take all of it. CEL adds a sign and refuses days. Manifests take a subset.
"""

import re
from decimal import Decimal

from perdure_protocol.util.units import SECOND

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
# The subset for manifests, which the CRDs publish: at most five terms, shorter numbers, and no unit below ms.
MANIFEST_DURATION_PATTERN = r"^(([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)){1,5}$"


def duration_terms(text: str) -> list[tuple[str, int]]:
    """Each number of a valid duration, with its unit in nanoseconds."""
    return [(number, _UNITS[unit]) for number, unit in _TERM.findall(text)]


def parse_go_duration(text: str) -> int:
    """Returns exact nanoseconds. Raises ValueError."""
    if not re.fullmatch(f"(?:{_TERM.pattern})+", text):
        raise ValueError(f"{text[:100]!r} is not a duration such as 90s or 1h30m")
    total = int(sum(Decimal(number) * unit for number, unit in duration_terms(text)))
    if total >= 2**63:
        raise ValueError(f"{text[:100]!r} is too long a duration")
    return total

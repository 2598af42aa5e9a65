"""Regular expressions. RE2 is CEL's dialect, and never backtracks."""

import functools
import re
from typing import Any

import re2

from perdure_model.definition.expression.meter import CostMeter, ExpressionError

MAX_PATTERN_LENGTH = 500
_STEPS_PER_UNIT = 32
# A class such as \pL compiles to over a thousand instructions, but only a few are active for any one character.
_UNICODE_CLASS_COST = 1500
_TOKEN = re.compile(
    r"""(?P<quoted>\\Q.*?(?:\\E|\Z))
      | \\[pPx]\{[^}]*\} | \\[pP]?.
      | \[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\]
      | (?P<flags>\(\?[a-zA-Z-]*\))
      | \{(?P<min>[0-9]+)(?:,(?P<max>[0-9]*))?\}
      | .""",
    re.VERBOSE | re.DOTALL,
)


def matches(meter: CostMeter, text: str, pattern: str) -> bool:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ExpressionError(f"a regular expression may have at most {MAX_PATTERN_LENGTH} characters")
    states, compile_cost = _estimate_cost(pattern)
    if pattern not in meter.patterns:
        meter.charge(compile_cost)
    compiled = _compile(pattern)
    meter.patterns.add(pattern)
    data = text.encode()
    # At worst, each byte is taken through each state.
    meter.charge(states * len(data) // _STEPS_PER_UNIT)
    return compiled.search(data) is not None


@functools.lru_cache(256)
def _estimate_cost(pattern: str) -> tuple[int, int]:
    """Upper bounds on the states of the pattern's automaton, and on the cost of building it."""
    states = _expanded_size(pattern, unicode_class=1)
    # RE2 takes quadratic time over a long optional repetition.
    return states, 500 + 20 * len(pattern) + _expanded_size(pattern, _UNICODE_CLASS_COST) + states**2 // 128


def _expanded_size(pattern: str, unicode_class: int) -> int:
    """The number of tokens once each counted repetition is written out."""
    size = last = 0
    group_starts: list[int] = []
    for token in _TOKEN.finditer(pattern):
        if token["min"]:
            count = max(int(token["max"] or token["min"]), 1)
            size += last * (count - 1)
            last *= count
        elif token[0] == "(":
            group_starts.append(size)
        elif token[0] == ")" and group_starts:
            last = size - group_starts.pop()
        elif token["quoted"] or token["flags"] or token[0] in "*+?":
            # A repetition that follows may still apply to what came before.
            size += len(token[0])
            last += 1
        else:
            last = unicode_class if r"\p" in token[0].lower() else 1
            size += last
    return size


@functools.lru_cache(16)
def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.never_capture = True
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ExpressionError(f"{pattern!r:.80} is not a regular expression: {reason:.200}") from None
    finally:
        # The library's own cache would hold 128 patterns of up to 8 MiB each.
        re2.purge()

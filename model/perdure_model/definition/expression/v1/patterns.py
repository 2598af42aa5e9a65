"""Regular expressions, on an engine that never backtracks."""

import functools
import re

from pydantic_core import SchemaError, SchemaValidator, core_schema

from perdure_model.definition.expression.meter import CostMeter, ExpressionError

_MAX_PATTERN_LENGTH = 500
_REPEAT = re.compile(r"(?<=(.))\{\s*(\d+)\s*(?:,\s*(\d*)\s*)?\}", re.DOTALL)
_FLAGS = re.compile(r"\(\?([a-zA-Z-]+)")
_UNICODE_CLASS = re.compile(r"\\[wWpPdD]")
# The engine gives up on a pattern whose automaton passes 10 MB, which takes it about this long.
_MAX_AUTOMATON_COST = 400_000


def matches(meter: CostMeter, text: str, pattern: str) -> bool:
    if not isinstance(text, str) or not isinstance(pattern, str):
        raise TypeError
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise ExpressionError(f"a regular expression may have at most {_MAX_PATTERN_LENGTH} characters")
    states, compile_cost = _estimate_cost(pattern)
    if pattern not in meter.patterns:
        meter.patterns.add(pattern)
        meter.charge(compile_cost)
    meter.charge(states * len(text) // 32)
    compiled = _compile(pattern)
    if isinstance(compiled, str):
        raise ExpressionError(f"{pattern!r:.80} is not a regular expression: {compiled}")
    return compiled.isinstance_python(text)


@functools.lru_cache(256)
def _estimate_cost(pattern: str) -> tuple[int, int]:
    """Upper bounds on the states of the pattern's automaton, and on the cost of building it."""
    flags = "".join(_FLAGS.findall(pattern))
    if "x" in flags:
        raise ExpressionError("the x flag of regular expressions is not supported")
    added, factor = 0, 1
    for before, minimum, maximum in _REPEAT.findall(pattern):
        count = max(int(maximum or minimum), 1)
        if before.isalnum() or before in "].":
            added += count
        else:
            factor *= count
    states = (len(pattern) + added) * factor
    classes = len(_UNICODE_CLASS.findall(pattern))
    automaton = min(20 * states + (1000 * (classes + added) * factor if classes else 0), _MAX_AUTOMATON_COST)
    return states, automaton + (3000 * len(pattern) if "i" in flags else 0)


@functools.lru_cache(16)
def _compile(pattern: str) -> SchemaValidator | str:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError as error:
        return str(error).splitlines()[-1].strip().removeprefix("SchemaError: ").removeprefix("error: ")

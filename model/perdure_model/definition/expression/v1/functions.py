"""The functions that revision 1 expressions may call."""

from collections.abc import Callable
from typing import Any

from perdure_model.definition.expression.conversions import decode_json, encode_json
from perdure_model.definition.expression.meter import CHARACTERS_PER_UNIT, CostMeter
from perdure_model.definition.expression.v1.patterns import matches
from perdure_model.definition.expression.values import as_text

NATIVE = frozenset(
    {"int", "uint", "double", "bytes", "timestamp", "duration", "dyn", "type", "startsWith", "endsWith"}
    | {"getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear"}
    | {"getHours", "getMinutes", "getSeconds", "getMilliseconds"}
)

# From the library's extensions: those whose work is in proportion to their arguments.
_LINEAR = (
    *("bool", "contains", "min", "max", "sum", "sort", "reverse", "slice", "flatten"),
    *("charAt", "indexOf", "substring", "trim", "base64.encode", "base64.decode"),
    *("math.greatest", "math.least", "math.abs", "math.ceil", "math.floor", "math.round"),
)


def _extension(name: str, surcharge: Callable[..., int] | None = None) -> Callable[..., Any]:
    """The surcharge pays ahead for a result, or a loop, that can be far larger than the arguments."""

    def call(meter: CostMeter, *args: Any) -> Any:
        from cel.stdlib import STDLIB_FUNCTIONS

        if surcharge:
            meter.charge(max(surcharge(*args), 0))
        return STDLIB_FUNCTIONS[name](*args)

    return call


def _replace_cost(text: str, old: str, new: str, limit: int = -1) -> int:
    return text.count(old) * len(new) // CHARACTERS_PER_UNIT


# Each is called with the meter and then its arguments, which have been weighed.
METERED: dict[str, Callable[..., Any]] = {
    **{name: _extension(name) for name in _LINEAR},
    "lowerAscii": _extension("lowerAscii", len),
    "upperAscii": _extension("upperAscii", len),
    "split": _extension("split", lambda text, separator, limit=None: text.count(separator)),
    "join": _extension("join", lambda items, separator="": len(items) * len(separator) // CHARACTERS_PER_UNIT),
    "replace": _extension("replace", _replace_cost),
    "lists.range": _extension("lists.range", int),
    "matches": matches,
    "string": lambda meter, value: value.decode() if isinstance(value, bytes) else as_text(value),
    "json.decode": decode_json,
    "json.encode": encode_json,
}

"""The values of number, string and bytes literals."""

import math
import re

from perdure_model.definition.expression.meter import ExpressionError
from perdure_model.definition.expression.values import INT_RANGE, UINT_RANGE, UInt

_INTEGER = re.compile(r"(-?)(?:0x([0-9a-fA-F]+)|0*([0-9]+))([uU]?)")
_MAX_DIGITS = 20
_QUOTED = re.compile(r"""([bB]?)([rR]?)('''|\"\"\"|'|")(.*)\3""", re.DOTALL)
_ESCAPE = re.compile(r"(\\(?:[xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|.))", re.DOTALL)
_SHORT_ESCAPES = dict(zip("abfnrtv\\?\"'`", "\a\b\f\n\r\t\v\\?\"'`", strict=True))


def number(token: str) -> int | float:
    """The token includes its minus sign, without which the smallest int would be out of range."""
    if integer := _INTEGER.fullmatch(token):
        sign, hexadecimal, decimal, unsigned = integer.groups()
        if len(decimal or "") <= _MAX_DIGITS:
            value = int(sign + hexadecimal, 16) if hexadecimal else int(sign + decimal)
            if value in (UINT_RANGE if unsigned else INT_RANGE):
                return UInt(value) if unsigned else value
    elif token[-1] in "uU":
        raise ExpressionError(f"syntax error: {token:.40} is not a number")
    elif math.isfinite(double := float(token)):
        return double
    raise ExpressionError(f"{token:.40} is outside the range of a 64-bit number")


def quoted(token: str) -> str | bytes | None:
    """None if the token is not a string or bytes literal."""
    if not (found := _QUOTED.fullmatch(token)):
        return None
    is_bytes, is_raw, _, body = found.groups()
    pieces = [body] if is_raw else _ESCAPE.split(body)
    try:
        # Splitting leaves the escapes at the odd positions.
        data = b"".join(
            _unescaped(piece[1:], bool(is_bytes)) if index % 2 else piece.encode() for index, piece in enumerate(pieces)
        )
    except (ValueError, OverflowError):
        raise ExpressionError(f"syntax error: {token!r:.40} has an invalid Unicode character") from None
    return data if is_bytes else data.decode()


def _unescaped(escape: str, in_bytes: bool) -> bytes:
    if escape in _SHORT_ESCAPES:
        return _SHORT_ESCAPES[escape].encode()
    if len(escape) == 1:
        raise ExpressionError(f"syntax error: \\{escape} is not an escape; double the backslash, or write r'...'")
    code = int(escape, 8) if escape[0].isdigit() else int(escape[1:], 16)
    return bytes([code]) if in_bytes and escape[0] not in "uU" else chr(code).encode()

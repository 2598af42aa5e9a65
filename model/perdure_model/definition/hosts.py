"""Which hosts an http step may call, so that a run's data cannot choose where a Secret goes."""

import re
from collections.abc import Sequence
from typing import Any

_NAME = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
_ALLOWED_HOST = re.compile(
    rf"(?:(?P<scheme>https?)://)?(?P<wildcard>\*\.)?(?P<host>{_NAME}|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{{1,5}}))?"
)
_DEFAULT_PORTS = {"http": 80, "https": 443}
# Stands for an expression in a URL's text.
_VALUE = "\0"


def is_host_pattern(pattern: str) -> bool:
    return bool(_ALLOWED_HOST.fullmatch(pattern.lower()))


def is_host_allowed(patterns: Sequence[str], scheme: str, host: str, port: int | None) -> bool:
    """A pattern with no scheme means https, and one with no port means its scheme's default."""
    host = host.lower()
    for pattern in patterns:
        allowed = _ALLOWED_HOST.fullmatch(pattern.lower())
        if not allowed or scheme != (allowed["scheme"] or "https"):
            continue
        if port != int(allowed["port"] or _DEFAULT_PORTS[scheme]):
            continue
        subdomains = rf"{_NAME}\." if allowed["wildcard"] else ""
        if re.fullmatch(subdomains + re.escape(allowed["host"].strip("[]")), host):
            return True
    return False


def has_value(pieces: Sequence[Any]) -> bool:
    return any(isinstance(piece, dict) and "value" in piece for piece in pieces)


def value_chooses_host(url: Sequence[Any]) -> bool:
    """Whether an expression can change the URL's scheme, host or port.

    An expression that begins the URL is inserted as is. Any other is percent-encoded, so it stays in its own part.
    """
    if has_value(url[:1]):
        return True
    # A Secret is trusted, as the definition's own text is.
    text = ""
    for piece in url:
        if isinstance(piece, str):
            text += piece
        else:
            text += _VALUE if "value" in piece else "secret"
    parts = re.match(r"(?P<scheme>[^/?#]*//+)?(?P<authority>[^/?#]*)", text)
    assert parts
    host_and_port = parts["authority"].rpartition("@")[2]
    return _VALUE in (parts["scheme"] or "") + host_and_port

"""Tracing is on once the program has set an OpenTelemetry provider. Until then, OpenTelemetry is not even imported."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from perdure.middleware import Middleware

if TYPE_CHECKING:
    from perdure.telemetry.spans import Spans


def before(middleware: Sequence[Middleware], encrypts: bool) -> Sequence[Middleware]:
    """The middleware, with tracing outermost if it is on."""
    spans = active(encrypts)
    return (spans, *middleware) if spans else middleware


def active(encrypts: bool = False) -> "Spans | None":
    if "opentelemetry.trace" not in sys.modules:
        return None
    from perdure.telemetry.spans import spans_if_provided

    return spans_if_provided(encrypts)

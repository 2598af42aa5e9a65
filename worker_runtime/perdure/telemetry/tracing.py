"""Tracing is on once the program has set an OpenTelemetry provider. Until then, OpenTelemetry is not even imported."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.telemetry.spans import Spans


def active() -> "Spans | None":
    if "opentelemetry.trace" not in sys.modules:
        return None
    from perdure.telemetry.spans import spans_if_provided

    return spans_if_provided()

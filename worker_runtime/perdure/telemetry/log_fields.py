"""A logging filter that adds the current run's ids to any logger's records."""

import logging

from perdure.activity_context import current_attempt
from perdure.replay.instance import running
from perdure.telemetry import tracing
from perdure_protocol.util.logs import log_fields


def add_run_fields(record: logging.LogRecord) -> bool:
    """A filter for a log handler: `handler.addFilter(perdure.add_run_fields)`."""
    fields: dict[str, object] = {}
    if run := running():
        fields = log_fields(run.workflow_id, run.run_id)
    elif attempt := current_attempt.get():
        spans = tracing.active()
        trace_id = spans.trace_id() if spans else None
        fields = log_fields(attempt.workflow_id, attempt.run_id, activity=attempt.name, trace_id=trace_id)
        fields["attempt"] = attempt.attempt
    for name, value in fields.items():
        vars(record).setdefault(name, value)
    return True

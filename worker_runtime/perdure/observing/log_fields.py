"""Says, on any logger's records, which run they come from."""

import logging

from perdure.attempts import current_attempt
from perdure.observing import tracing
from perdure.replay.run import running
from perdure_protocol.logs import about


def add_run_fields(record: logging.LogRecord) -> bool:
    """A filter for a log handler: `handler.addFilter(perdure.add_run_fields)`."""
    fields: dict[str, object] = {}
    if run := running():
        fields = about(run.workflow_id, run.run_id)
    elif attempt := current_attempt.get():
        trace_id = (spans := tracing.active()) and spans.trace_id()
        fields = about(attempt.workflow_id, attempt.run_id, activity=attempt.name, trace_id=trace_id)
        fields["attempt"] = attempt.attempt
    for name, value in fields.items():
        vars(record).setdefault(name, value)
    return True

"""Applies a schedule's condition. Temporal's schedule has no field for one, so it is kept in the schedule's memo."""

import functools
import json

from temporalio.api.common.v1 import Memo

from perdure_model.definition.expression.meter import ExpressionError
from perdure_model.resources.schedule_condition import Condition, PastRuns
from perdure_protocol.calls.schedules import CONDITION_MEMO
from perdure_protocol.conversions import time_text
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.schedule_pb2 import ScheduleRecord

_FAILED = "The condition failed for "


def check(memo: Memo) -> None:
    if CONDITION_MEMO in memo.fields:
        try:
            _parse(memo.fields[CONDITION_MEMO].data)
        except ValueError as error:
            raise InvalidArgument(f"The schedule's condition is invalid: {error}.") from None


def allows(record: ScheduleRecord, nominal: int, *, is_backfill: bool = False) -> bool:
    """A condition that fails allows no run, and sets the schedule's error. A backfill sees no past runs."""
    memo, info = record.definition.memo, record.progress.info
    if CONDITION_MEMO not in memo.fields:
        return True
    past = PastRuns() if is_backfill else _past_runs(record)
    try:
        holds = _parse(memo.fields[CONDITION_MEMO].data).holds(nominal, past)
    except (ExpressionError, ValueError) as error:
        info.invalid_schedule_error = f"{_FAILED}{time_text(nominal)}: {error}"
        return False
    if info.invalid_schedule_error.startswith(_FAILED):
        info.invalid_schedule_error = ""
    return holds


def _past_runs(record: ScheduleRecord) -> PastRuns:
    """An action that waits counts as a run, so that times which are caught up on together see one another."""
    progress = record.progress
    pending = (action.nominal for action in (*progress.starting, *progress.waiting) if not action.manual)
    return PastRuns(max(pending, default=progress.last_started), progress.succeeded, progress.failed)


@functools.lru_cache(maxsize=1024)
def _parse(data: bytes) -> Condition:
    # Anything else could be nested too deeply to read.
    if not data.startswith(b'"'):
        raise ValueError(f"the memo {CONDITION_MEMO} must be a string in JSON")
    return Condition.parse(json.loads(data))

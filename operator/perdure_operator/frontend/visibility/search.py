"""The queries that list and count runs, whichever database holds their rows."""

import contextlib
import json
from collections.abc import Iterator

from perdure_cluster.database.interface import MAX_SEARCH_SECONDS, Database, SearchTimeout
from perdure_cluster.database.schema import NEVER
from perdure_operator.frontend.paging import PAGE_BYTES, bad_token
from perdure_operator.frontend.visibility.filters import Filter
from perdure_operator.frontend.visibility.syntax import invalid
from perdure_protocol.search_attributes import INT, KEYWORD, SYSTEM, typed

# How the fields that may be null sort then. An open run will run for longer than any closed one.
_WHEN_NULL = {
    **dict.fromkeys(("ParentWorkflowId", "ParentRunId"), b""),
    **dict.fromkeys(("ExecutionDuration", "HistoryLength", "HistorySizeBytes", "StateTransitionCount"), NEVER),
}


async def page(database: Database, wanted: Filter, size: int, token: bytes) -> tuple[list[bytes], bytes]:
    """A token names the last run of its page, not a position, so that added or deleted runs do not shift pages."""
    field, descending = wanted.order or ("StartTime", True)
    order, order_parameters = wanted.column_to_order_by(field), []
    if field in _WHEN_NULL:
        order, order_parameters = f"coalesce({field}, ?)", [_WHEN_NULL[field]]
    sql = f"SELECT summary, {order}, RunId FROM {wanted.tables} WHERE {wanted.condition}"
    parameters = [*order_parameters, *wanted.parameters]
    comparator, direction = ("<", "DESC") if descending else (">", "ASC")
    if token:
        value, run_id = _read_token(token, field)
        # The first comparison is the one that an index serves.
        sql += f" AND {order} {comparator}= ? AND ({order}, RunId) {comparator} (?, ?)"
        parameters += [*order_parameters, value, *order_parameters, value, run_id]
    with within_time_limit():
        rows = await database.search(f"{sql} ORDER BY 2 {direction}, 3 {direction} LIMIT ?", [*parameters, size + 1])
    summaries: list[bytes] = []
    bytes_left = PAGE_BYTES
    for summary, _, _ in rows:
        bytes_left -= len(summary)
        if len(summaries) == size or (summaries and bytes_left < 0):
            last = rows[len(summaries) - 1][1:]
            return summaries, json.dumps([each.decode() if isinstance(each, bytes) else each for each in last]).encode()
        summaries.append(summary)
    return summaries, b""


async def count(database: Database, wanted: Filter) -> list[tuple[str, int]]:
    """Returns a count for each status if the filter groups, and otherwise one count with an empty name."""
    with within_time_limit():
        if not wanted.by_status:
            ((total,),) = await database.search(
                f"SELECT count(*) FROM {wanted.tables} WHERE {wanted.condition}", wanted.parameters
            )
            return [("", total)]
        sql = f"SELECT ExecutionStatus, count(*) FROM {wanted.tables} WHERE {wanted.condition} GROUP BY 1 ORDER BY 1"
        return [(status.decode(), total) for status, total in await database.search(sql, wanted.parameters)]


@contextlib.contextmanager
def within_time_limit() -> Iterator[None]:
    try:
        yield
    except SearchTimeout:
        raise invalid(
            f"it takes longer than the limit of {MAX_SEARCH_SECONDS} seconds; "
            "use fewer conditions, or narrow it by StartTime or WorkflowType"
        ) from None


def _read_token(token: bytes, field: str) -> list[object]:
    try:
        value, run_id = json.loads(token)
        position = (typed(value, KEYWORD if SYSTEM[field] == KEYWORD else INT), typed(run_id, KEYWORD))
    except (ValueError, TypeError, RecursionError):
        raise bad_token() from None
    return [each.encode() if isinstance(each, str) else each for each in position]

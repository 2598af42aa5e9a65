from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from perdure_model.presentation.listing import filter_literal, status_of
from perdure_operator.frontend.visibility.filters import MAX_CONDITIONS, MAX_DEPTH, compile_filter
from perdure_operator.frontend.visibility.index import VisibilityIndex
from perdure_protocol import search_attributes as sa
from perdure_protocol.errors import InvalidArgument

REGISTERED = {
    "Customer": sa.KEYWORD,
    "Notes": sa.TEXT,
    "Amount": sa.INT,
    "Ratio": sa.DOUBLE,
    "Paid": sa.BOOL,
    "Due": sa.DATETIME,
    "Tags": sa.KEYWORD_LIST,
    "odd name-1": sa.KEYWORD,
}
NOON = datetime(2026, 1, 1, 12)


def summary(workflow_id, minute=0, status="RUNNING", lasted=None, attributes=(), **fields):
    started = NOON + timedelta(minutes=minute)
    kinds = {**REGISTERED, **sa.PREDEFINED}
    return WorkflowExecutionInfo(
        execution={"workflow_id": workflow_id, "run_id": f"run-{workflow_id}"},
        status=f"WORKFLOW_EXECUTION_STATUS_{status}",
        start_time=started,
        close_time=lasted and started + timedelta(seconds=lasted),
        search_attributes={
            "indexed_fields": {name: sa.payload_of(value, kinds[name]) for name, value in dict(attributes).items()}
        },
        **fields,
    )


def put(index, *summaries, namespace="ns"):
    index.apply({(namespace + s.execution.run_id).encode(): (namespace, s.SerializeToString()) for s in summaries})


def page(index, query, size=1000, token=b""):
    found, token = index.page("ns", compile_filter(query, REGISTERED), size, token)
    return [WorkflowExecutionInfo.FromString(each).execution.workflow_id for each in found], token


@pytest.fixture
def index():
    index = VisibilityIndex(in_memory=False)
    a = {"Customer": "O'Neil", "Notes": "Crème brûlée, order-12", "Amount": 5, "Paid": True, "Tags": ["x", "y"]}
    b = {"Customer": "Ada", "Notes": "order-13 12", "Amount": -2, "Ratio": 0.5, "Paid": False, "Tags": ["y", "y"]}
    c = {"Due": "2026-02-01T00:00:00+01:00", "odd name-1": "100%", "TemporalScheduledById": "nightly"}
    put(
        index,
        summary("a", 0, "COMPLETED", 90, a, type={"name": "order"}, history_length=11),
        summary("b", 1, "CONTINUED_AS_NEW", 5, b, type={"name": "order-v2"}),
        summary("c", 2, attributes=c, type={"name": "Order"}, parent_execution={"workflow_id": "a"}, task_queue="q"),
    )
    put(index, summary("elsewhere", attributes=a), namespace="other")
    yield index
    index.close()


@pytest.mark.parametrize("status", [name.removeprefix("WORKFLOW_EXECUTION_STATUS_") for name in Status.keys()[1:]])
def test_a_status_is_found_by_the_name_that_is_printed_for_it(index, status):
    put(index, run := summary("d", 3, status))
    printed = filter_literal(status_of(run))
    assert "d" in page(index, f"ExecutionStatus = {printed}")[0]
    assert "d" not in page(index, f"ExecutionStatus NOT IN ({printed})")[0]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", "cba"),
        ("WorkflowId = 'a' or WorkflowId = \"b\" AND Amount < 0", "ba"),
        ("(WorkflowId = 'a' OR WorkflowId = 'b') AND Amount < 0", "b"),
        ("WorkflowId not in ('a', 'c')", "b"),
        ("RunId <> 'run-a'", "cb"),
        ("WorkflowType STARTS_WITH 'order'", "ba"),
        ("WorkflowType NOT STARTS_WITH 'order-'", "ca"),
        ("WorkflowType STARTS_WITH 'ord_r'", ""),
        ("TaskQueue = 'q'", "c"),
        ("ExecutionStatus = 'ContinuedAsNew'", "b"),
        ("ExecutionStatus != 1", "ba"),
        ("StartTime > '2026-01-01T13:00:00+01:00'", "cb"),
        ("StartTime BETWEEN '2026-01-01T12:00:00Z' AND '2026-01-01T12:01:00Z' AND Paid = false", "b"),
        ("StartTime NOT BETWEEN '2026-01-01T12:00:00Z' AND '2026-01-01T12:01:00Z'", "c"),
        ("ExecutionTime = 1767268800000000000", "a"),
        ("CloseTime IS NULL", "c"),
        ("ExecutionDuration > '1m'", "a"),
        ("ExecutionDuration <= '00:00:05'", "b"),
        ("HistoryLength >= 11", "a"),
        ("ParentWorkflowId IS NOT NULL", "c"),
        ("RootWorkflowId = 'b'", "b"),
        ("Customer = 'O''Neil'", "a"),
        (r"Customer = 'O\'Neil'", "a"),
        ("Customer = 'ada'", ""),
        ("Customer != 'Ada'", "a"),
        ("NOT Customer = 'Ada'", "a"),
        ("NOT (Customer = 'Ada' OR Amount > 9)", "a"),
        ("NOT NOT Customer = 'Ada'", "b"),
        ("Customer IS NULL", "c"),
        ("NOT Customer IS NULL", "ba"),
        ("Customer STARTS_WITH 'A'", "b"),
        ("Amount IN (5, 6)", "a"),
        ("Amount BETWEEN -2 AND 4.5", "b"),
        ("Ratio >= 5e-1", "b"),
        ("Paid = TRUE", "a"),
        ("Due < '2026-02-01T00:00:00Z'", "c"),
        ("Tags = 'y'", "ba"),
        ("Tags != 'x'", "cb"),
        ("Tags IN ('x', 'z')", "a"),
        ("Notes = 'CREME'", "a"),
        ("Notes = 'order-12'", "a"),
        ("Notes = 'brulee 13'", "ba"),
        ("Notes = 'ord'", ""),
        ("Notes != 'creme'", "cb"),
        ("`odd name-1` = '100%'", "c"),
        ("ScheduledById = 'nightly'", "c"),
        ("WorkflowId = 'x'' OR ''1''=''1'", ""),
        ("ORDER BY StartTime", "abc"),
        ("Amount IS NOT NULL order by CloseTime desc", "ab"),
    ],
)
def test_filters(index, query, expected):
    assert "".join(page(index, query)[0]) == expected
    assert index.count("ns", compile_filter(query, REGISTERED)) == [("", len(expected))]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("Nothing = 1", "'Nothing' is not a search attribute"),
        ("`id) OR (1` = 1", "is not a search attribute"),
        ("WorkflowId = a", "text needs quotes"),
        ("WorkflowId =", "ends too soon"),
        ("WorkflowId = 'a'; DROP TABLE runs", "at character 17"),
        ("WorkflowId LIKE 'a%'", "LIKE"),
        ("WorkflowId = 1", "WorkflowId, of type Keyword"),
        ("Amount = '1'", "Amount, of type Int"),
        ("Amount = 99999999999999999999", "Amount"),
        ("Amount STARTS_WITH 1", "STARTS_WITH does not apply"),
        ("Tags > 'a'", "does not apply"),
        ("Notes = '...'", "no words"),
        ("StartTime > 'today'", "today"),
        ("ExecutionStatus = 'Done'", "Running, Completed"),
        ("ExecutionDuration > 'long'", "duration"),
        ("GROUP BY WorkflowType", "only ExecutionStatus"),
        ("ORDER BY Amount", "ORDER BY takes"),
        pytest.param("NOT " * 10_000 + "Paid = true", "nested", id="deep"),
        pytest.param(" OR ".join(["Paid = true"] * (MAX_CONDITIONS + 1)), "conditions", id="wide"),
        pytest.param(" " * 100_000, "characters long", id="long"),
    ],
)
def test_a_bad_filter_is_refused_with_its_cause(query, cause):
    with pytest.raises(InvalidArgument, match=cause):
        compile_filter(query, REGISTERED)


def test_the_largest_filters_that_are_accepted_run(index):
    assert page(index, " OR ".join(["Customer != 'Ada'"] * MAX_CONDITIONS))[0] == ["a"]
    assert page(index, "Notes = '" + "word " * (MAX_CONDITIONS - 1) + "creme'")[0] == ["a"]
    assert page(index, f"Amount IN ({','.join(map(str, range(9000)))})")[0] == ["a"]
    nested = "Customer NOT STARTS_WITH 'A'"
    for level in range(MAX_DEPTH):
        nested = f"Amount = 5 {'AND' if level % 2 else 'OR'} ({nested})"
    assert page(index, nested)[0] == ["a"]


@settings(deadline=None, derandomize=True)
@given(st.text(st.sampled_from("a'\"\\%_ \n`?é\U0010ffff"), min_size=1), st.integers(0, 5))
def test_any_text_stays_text(text, cut):
    index = VisibilityIndex(in_memory=True)
    put(index, summary(text), summary("z"))
    assert page(index, f"WorkflowId = {filter_literal(text)}")[0] == [text]
    assert page(index, f"WorkflowId STARTS_WITH {filter_literal(text[: cut + 1])}")[0] == [text]
    index.close()


def test_counts_by_status(index):
    counts = index.count("ns", compile_filter("WorkflowId != 'b' GROUP BY ExecutionStatus", {}))
    assert counts == [("Completed", 1), ("Running", 1)]


def test_a_new_summary_replaces_the_old_attributes(index):
    put(index, summary("a", attributes={"Tags": ["z"]}))
    assert (page(index, "Tags = 'x'")[0], page(index, "Tags = 'z'")[0]) == ([], ["a"])


def test_values_from_when_a_name_had_another_type_do_not_match(index):
    assert index.count("ns", compile_filter("Customer > 0", {"Customer": sa.INT})) == [("", 0)]


@pytest.mark.parametrize("query", ["", "ORDER BY WorkflowId", "ORDER BY ParentWorkflowId DESC"])
def test_paging_gives_each_run_once_while_runs_start_close_and_go(query):
    index = VisibilityIndex(in_memory=True)
    ids = [f"w{n:02}" for n in range(40)]
    put(index, *(summary(each, n // 7) for n, each in enumerate(ids)))
    seen, token = page(index, query, 3)
    while token:
        index.apply({f"nsrun-{seen[-1]}".encode(): None})
        put(index, summary(f"new-{len(seen)}", 99), summary(seen[0], ids.index(seen[0]) // 7, "FAILED", 1))
        found, token = page(index, query, 3, token)
        seen += found
    assert sorted(each for each in seen if not each.startswith("new")) == ids
    index.close()


def test_a_page_of_large_memos_is_cut_short(index):
    put(index, *(summary(f"big-{n}", 9, memo={"fields": {"m": {"data": b"x" * 900_000}}}) for n in range(3)))
    found, token = page(index, "")
    assert found == ["big-2", "big-1"]
    assert page(index, "", token=token) == (["big-0", "c", "b", "a"], b"")


@pytest.mark.parametrize("token", [b"\xff", b"5", b"[1]", b'[[], "a"]', b'[1e999, "a"]'])
def test_a_bad_page_token_is_refused(index, token):
    with pytest.raises(InvalidArgument, match="page token"):
        page(index, "", token=token)

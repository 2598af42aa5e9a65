"""Whatever is written as a filter or an expression has a value, or is refused with a cause."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure_cluster.database.postgres import PostgresDatabase
from perdure_cluster.database.sqlite import SqliteDatabase
from perdure_model.definition.expression.functions import FUNCTIONS
from perdure_model.definition.expression.meter import ExpressionError
from perdure_operator.frontend.visibility import QueryPool, search
from perdure_operator.frontend.visibility.filters import compile_filter
from perdure_protocol import search_attributes
from perdure_protocol.errors import InvalidArgument
from tests.bad_input.seeded import filled, seeded
from tests.support.caps import within_caps
from tests.unit.model.definition.test_expressions import evaluate
from tests.unit.operator.frontend.test_filters import REGISTERED, put, summary

NUMBERS = ["0", "-1", "2", "1.5", "1e308", "1e999", "9223372036854775807", "-9223372036854775808", "9" * 30, "9" * 5000]
TEXTS = ["''", "'a'", "'\0'", "'é日本'", "'%'", "'\\'", "'\\u0000'", "'('", "'1h'", "'99999999999h'", "'NaN'", "'²'"]
TIMES = ["'2026-01-01T00:00:00Z'", "'0001-01-01T00:00:00+23:59'", "'9999-12-31T23:59:59-23:59'", "'2026-02-30'"]
DEBRIS = [
    "",
    "(",
    ")",
    "'",
    '"',
    "`",
    "\\",
    "\0",
    "\n",
    ",",
    ".",
    "}",
    "${",
    "--",
    ";",
    "(" * 3000,
    "!" * 3000,
    "-" * 3000,
]


def sentences(atoms, forms):
    """Well formed, or with one stretch replaced by debris."""
    whole = st.recursive(
        atoms, lambda inner: st.builds(filled, st.sampled_from(forms), st.tuples(inner, inner, inner)), max_leaves=8
    )

    def damaged(text, place, length, debris):
        place %= len(text) + 1
        return text[:place] + debris + text[place + length :]

    return whole | st.builds(damaged, whole, st.integers(0, 200), st.integers(0, 3), st.sampled_from(DEBRIS))


ATTRIBUTES = [*(f"`{name}`" for name in REGISTERED), *search_attributes.PREDEFINED, "Unknown"]
ATTRIBUTES += ["WorkflowId", "ExecutionStatus", "StartTime", "CloseTime", "ExecutionDuration", "HistoryLength"]
OPERATORS = [*(f"@ {each} @" for each in ("=", "!=", "<", ">=", "STARTS_WITH", "NOT STARTS_WITH", "LIKE"))]
OPERATORS += ["@ IN (@, @)", "@ NOT IN (@)", "@ BETWEEN @ AND @", "@ IS NULL", "@ IS NOT NULL"]
VALUES = st.sampled_from([*NUMBERS, *TEXTS, *TIMES, "true", "null", "'Running'"])
CONDITIONS = st.builds(filled, st.sampled_from(OPERATORS), st.tuples(st.sampled_from(ATTRIBUTES), VALUES, VALUES))
FILTERS = sentences(
    CONDITIONS, ["@ AND @", "@ OR @", "(@)", "NOT @", "@ GROUP BY ExecutionStatus", "@ ORDER BY StartTime"]
)


@pytest.fixture(params=["sqlite", "postgres"])
async def index(request):
    if request.param == "sqlite":
        index = SqliteDatabase(None, QueryPool(None))
    else:
        index = PostgresDatabase(await request.getfixturevalue("postgres").new_database())
    await index.create_tables()
    await put(
        index,
        summary("a", 0, "COMPLETED", 9, {"Customer": "a", "Notes": "a b", "Amount": 2, "Tags": ["a"]}),
        summary("b"),
    )
    yield index
    await index.close()


@seeded(400)
@given(text=FILTERS)
async def test_a_filter_is_answered_or_refused(index, text):
    with within_caps():
        try:
            wanted = compile_filter(text, "ns", REGISTERED, index.dialect)
        except InvalidArgument as refusal:
            assert 0 < len(refusal.message) < 10_000
            return
        count = sum(count for _, count in await search.count(index, wanted))
        assert count <= 2
        if not wanted.by_status:
            assert len((await search.page(index, wanted, 10, b""))[0]) == count


OPERANDS = [*NUMBERS, *TEXTS, *TIMES, "null", "true", "1u", "b'\\xff'", "[]", "{}", "x", "input", "input.missing"]
OPERANDS += ["input.list", "input.map", "input.name", "input.when", "duration('1s')"]
FORMS = [f"(@ {each} @)" for each in ("+", "-", "*", "/", "%", "==", "<", "&&", "||", "in")]
FORMS += ["-(@)", "!(@)", "[@, @]", "{@: @}", "(@)[@]", "(@).a", "(@ ? @ : @)", "has((@).a)", "size(@)"]
FORMS += [f"(@).{macro}(x, @)" for macro in ("map", "filter", "all", "exists", "exists_one")]
FORMS += [
    form.replace("f", name)
    for name in sorted(FUNCTIONS)
    for form in (["f(@)", "f(@, @)"] if "." in name else ["f(@)", "(@).f()", "(@).f(@)", "(@).f(@, @)"])
]


@seeded(600)
@given(sentences(st.sampled_from(OPERANDS), FORMS))
def test_an_expression_gives_json_or_an_error(source):
    with within_caps():
        try:
            value = evaluate("${" + source + "}")
        except ExpressionError as error:
            assert str(error)
        else:
            assert json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode()) == value

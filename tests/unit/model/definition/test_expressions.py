import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from perdure_model.definition.expression.meter import COST_BUDGET, CostMeter, ExpressionError
from perdure_model.definition.revision import LATEST_REVISION
from perdure_model.definition.template import CompileContext, TemplateCompiler, parse, render
from tests.support.tools import REPOSITORY

INPUT = {
    "n": 3,
    "name": "Zoë",
    "list": [3, 1, 2],
    "map": {"b": 1, "a": 2, "c": 3},
    "none": None,
    "trap": "${input.n}",
    "when": datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC),
}


def evaluate(template, data=INPUT, meter=None, revision=LATEST_REVISION):
    problems = []
    compiled = TemplateCompiler(
        CompileContext(problems, revision), lambda read: None if read[0] == "input" else "unknown"
    ).value(template, "here")
    if problems:
        raise ExpressionError(str(problems[0]))
    return render(compiled, {"input": data}, meter or CostMeter())


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("${input.list}", [3, 1, 2]),
        ("${ input.n * 2 > 5 }", True),
        ("${input.none}", None),
        ("${input.n} of ${input.list} for ${input.name}, ${input.none}", "3 of [3,1,2] for Zoë, null"),
        ({"${input.n}": ["${input.n}", 1.5]}, {"${input.n}": [3, 1.5]}),
        ("$${HOME} costs $5 {", "${HOME} costs $5 {"),
        ("${input.trap}", "${input.n}"),
        ("<${input.trap}>", "<${input.n}>"),
        ("${{'a': {'}': \"}\"}}}", {"a": {"}": "}"}}),
        ("${input.n // a comment with a }\n + 1}", 4),
        ("${input.map['a'] + input.list[input.n - 1]}", 4),
        ("${input.map.map(k, k)}", ["a", "b", "c"]),
        ("${input.list.map(x, x > 1, [x].map(x, x * input.n)[0])}", [9, 6]),
        ("${input.list.map(input, input + 1)}", [4, 2, 3]),
        ("${input.list.exists_one(x, x == 1) && input.list.all(x, x > 0)}", True),
        ("${[0, 1].exists(x, 1 / x == 1)}", True),
        ("${input.missing || true}", True),
        ("${has(input.missing) ? input.missing : 'default'}", "default"),
        ("${has(input.none.field)}", False),
        ("${size(input.name) + input.list.size()}", 6),
        ("${input.name.upperAscii().split('O').join('-')}", "Z-ë"),
        ("${input.name.matches('^Z.ë$') && input.name.startsWith('Z') && input.name.contains('o')}", True),
        ("${[input.list.sum(), input.list.sort(), lists.range(2), math.greatest(1, 2)]}", [6, [1, 2, 3], [0, 1], 2]),
        ("${json.decode(json.encode(input.map)).a}", 2),
        ("${string(base64.decode(base64.encode(input.name))) + string(true)}", "Zoëtrue"),
        ("${input.when - duration('24h')}", "2030-01-01T03:04:05Z"),
        ("${[duration('1m30s'), duration('10s'), duration('0s'), duration('5ms')]}", ["90s", "10s", "0s", "0.005s"]),
        ("${type(input.n) == int && input.when.getFullYear() == 2030}", True),
    ],
)
def test_value(template, expected):
    assert evaluate(template) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("${input.n +}", "syntax error"),
        ("${}", "syntax error"),
        ("${input.n", "never closed"),
        ("${input.n = 1}", "syntax error"),
        ("${now()}", r"no function now\(\)"),
        ("${_(0)}", r"no function _\(\)"),
        ("${input.missing}", r"here: \$\{input.missing\}: no such key: 'missing'"),
        ("${input.missing + 1}", "no such key: 'missing'"),
        ("${input.none.a}", "cannot look up 'a' in null"),
        ("${input.list[-1]}", "outside a list of 3"),
        ("${input.n + 'a'}", r"the operator \+ cannot take an int and a string"),
        ("${input.n / 0}", "division by zero"),
        ("${0.0 / 0.0}", "no JSON form"),
        ("${int(input.list)}", r"int\(\) cannot take"),
        ("${input.list.filter(x, x)}", "needs a bool"),
        ("${input.n.split(',')}", r"split\(\) cannot take 3, ','"),
        ("${input.name.matches('(')}", "not a regular expression: missing \\)"),
        ("${1" + " + 1" * 20_000 + "}", "at most 500"),
        ("${input" + ".a" * 20_000 + "}", "at most 500"),
        ("${" + "(" * 100 + "1" + ")" * 100 + "}", "at most 24 deep"),
        ("${[1]" + ".map(x, x)" * 50 + "}", "at most 24 deep"),
        ("${[1]" + ".map(x, [[[[[[[[x]]]]]]]])" * 9 + "}", "nested more than 64"),
    ],
    ids=lambda value: value[:30],
)
def test_error(template, message):
    with pytest.raises(ExpressionError, match=message):
        evaluate(template)


@pytest.mark.parametrize(
    "source",
    [
        "input.map(a, input.map(b, input.map(c, 0)))",
        "input.all(a, input.all(b, true)) || true",
        "input.exists(a, input.exists(b, a.missing))",
        "input.map(a, input)",
        "['ab']" + ".map(s, s + s + s + s + s + s + s + s)" * 14,
        "[[1]]" + ".map(x, [x, x, x, x, x, x, x, x])" * 14,
        "lists.range(9000000000000)",
        " + ".join(["input"] * 200),
        "json.decode('[" + "9" * 4000 + "]').map(n, input.map(x, n))",
        "json.encode(input).replace('', json.encode(input))",
        "input.map(x, '').join(json.encode(input))",
        "json.encode(input).matches('(([0-9,]{100}){100}){100}x')",
        "json.encode(input).matches('([0-9,]{100}){10}[0-9,]{1000}x')",
        "'a'.matches('" + "a{0,1000}" * 50 + "')",
        "input.exists(x, 'a'.matches('('))",
        "input.map(x, input == input)",
        "input.map(x, -1 in input)",
        "input.map(x, 'a'.matches('\\\\w{200}' + string(x)))",
    ],
    ids=lambda source: source[:40],
)
def test_a_costly_expression_is_stopped(source):
    with pytest.raises(ExpressionError, match="too much work"):
        evaluate("${" + source + "}", list(range(10_000)))


def test_a_pattern_that_would_backtrack_for_ever_is_answered():
    assert evaluate("${input.matches('^(a+)+$')}", "a" * 1000 + "!") is False


def test_cost_follows_what_is_read_and_not_the_size_of_the_scope():
    def cost(source, count):
        meter = CostMeter()
        evaluate(source, {"rate": 2, "items": [{"id": n} for n in range(count)]}, meter)
        return meter.spent

    lookup = "${input.items[5].id * input.rate + size(input.items)}"
    assert cost(lookup, 10) == cost(lookup, 10_000)
    loop = "${input.items.filter(x, x.id % 2 == 0).map(x, {'id': x.id * input.rate})}"
    assert cost(loop, 10_000) <= 10 * cost(loop, 1000) < COST_BUDGET


def test_maps_have_one_order_in_every_process():
    program = f"""
import json
from {__name__} import evaluate
data = {{key: 1 for key in "qwertyuiop"}}
templates = ["${{input.map(k, k)}}", "${{true ? input : 1}}", "as text ${{[{{'z': 1, 'y': input}}]}}"]
print(json.dumps(evaluate(templates, data)))
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=REPOSITORY, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in ("1", "2")
    }
    assert len(outputs) == 1
    keys, copied, text = json.loads(outputs.pop())
    assert keys == sorted("qwertyuiop")
    assert list(copied) == list("qwertyuiop")
    assert text.startswith('as text [{"y":{"q":1,"w":1,')


def test_reads_that_are_compared_with_literals_are_listed():
    source = (
        "run.outcome == 'a' || 1 != steps['x'].state || item in ['b', input.c] || [1].all(x, x == 2 && run[x] == 3)"
    )
    expression, _ = parse(source + "}", 0)
    assert expression.comparisons == [(["run", "outcome"], "a"), (["steps", "x", "state"], 1), (["item"], "b")]


@pytest.mark.parametrize(
    "source",
    ["!" * 498 + "true", "true" + " && true" * 249, "false ? 0 : " * 124 + "true", "0" + " - 0" * 248 + " == 0"],
)
def test_the_longest_chains_fit_on_the_stack(source):
    assert evaluate("${" + source + "}") is True

import json

import pytest
import yaml
from temporalio.api.common.v1 import Memo, Payload
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_model.definition import DefinitionSpec, find_problems, prepare_start, referenced_definitions, step_summary
from perdure_model.definition.input_schema import BadInput, checked_input
from perdure_model.definition.start import read_header
from perdure_model.definition.summary import MEMO_KEY
from perdure_protocol import names
from perdure_protocol.errors import InvalidArgument


def spec(text):
    return DefinitionSpec.model_validate(yaml.safe_load(text))


def with_steps(*steps, rest=""):
    return spec("steps:\n" + "".join(f"- {{{step}}}\n" for step in steps) + rest)


A, B = "name: a, sleep: 1s", "name: b, sleep: 1s"


@pytest.mark.parametrize(
    ("steps", "path", "message"),
    [
        ([A, A], "steps[1].name", "another step is named a"),
        (["name: a"], "steps[0]", "needs exactly one of"),
        ([A + ", fail: {message: x}"], "steps[0]", "has sleep and fail"),
        (["name: build, sleep: 1s", B + ", dependsOn: [biuld]"], "steps[1].dependsOn[0]", "did you mean build?"),
        ([A + ", dependsOn: [b]", B], "steps[0].dependsOn", "cycle: a -> b -> a"),
        ([A + ", dependsOn: [a]"], "steps[0].dependsOn", "cycle: a -> a"),
        ([A + ", when: input.go"], "steps[0].when", "must be one expression"),
        ([A + ", when: '${input.go &&}'"], "steps[0].when", "syntax error"),
        ([A + ", when: '${inptu.go}'"], "steps[0].when", "no variable inptu"),
        ([A + ", when: '${item}'"], "steps[0].when", "only inside a step that has forEach"),
        ([A + ", forEach: {items: '${item}'}"], "steps[0].forEach.items", "only inside"),
        ([A + ", forEach: {items: abc}"], "steps[0].forEach.items", "must be a list"),
        ([A + ", when: '${run.outcome == 1}'"], "steps[0].when", "only in finally"),
        ([A + ", when: '${steps.b.output}'", B], "steps[0].when", "step b may not have finished"),
        ([A, B + ", dependsOn: [], when: '${steps.a.output}'"], "steps[1].when", "step a may not have finished"),
        ([A, B + ", when: '${steps.a.result}'"], "steps[1].when", "a step has output"),
        ([A, B + ", when: '${steps[input].output}'"], "steps[1].when", "name the step"),
        (["name: a-1, sleep: 1s", B + ", when: '${steps.a-1}'"], "steps[1].when", "steps['a-1']"),
        (["name: a, sleep: soon"], "steps[0].sleep", "not a duration"),
        (["name: a, sleep: '2030-01-01T00:00:00'"], "steps[0].sleep", "needs a time zone"),
        ([A + ", timeout: 0s"], "steps[0].timeout", "at least 1ms"),
        (["name: a, retry: {}, activity: {name: x, retry: {}}"], "steps[0].retry", "also set in activity"),
        (["name: a, activity: {name: x, input: 1, args: []}"], "steps[0].activity", "both input and args"),
        (["name: a, activity: {name: x, input: {k: ['${secrets.a.b}']}}"], "steps[0].activity.input.k[0]", "only an"),
        (["name: a, http: {url: 'http://h/${size(secrets.a.b)}'}"], "steps[0].http.url", "nothing else inside"),
        (["name: a, http: {url: 'file:///etc/passwd'}"], "steps[0].http.url", "must begin with http"),
        (["name: a, http: {url: 'http://h', headers: {'a b': c}}"], "steps[0].http.headers", "not a header name"),
        (["name: a, workflow: {}"], "steps[0].workflow", "exactly one of name and definitionRef"),
        (["name: a, workflow: {definitionRef: {name: b}, namespace: c}"], "steps[0].workflow.namespace", "its own"),
        (["name: a, job: {template: {spec: {}}}"], "steps[0].job.template.spec.containers", "is required"),
        ([A + ", compensate: {sleep: '${steps.b.output}'}", B], "steps[0].compensate.sleep", "may not have finished"),
    ],
)
def test_a_problem_is_reported_with_its_path(steps, path, message):
    [problem] = find_problems(with_steps(*steps))
    assert problem.path == path
    assert message in problem.message


@pytest.mark.parametrize(
    ("rest", "path"),
    [
        ("output: '${steps.c.output}'", "output"),
        ("finally: [{name: z, sleep: 1s, dependsOn: [a]}]", "finally[0].dependsOn[0]"),
        ("finally: [{name: z, sleep: 1s, compensate: {sleep: 1s}}]", "finally[0].compensate"),
        ("inputSchema: {properties: {n: {typ: string}}}", "inputSchema.properties.n.typ"),
        ("inputSchema: {properties: {n: {type: text}}}", "inputSchema.properties.n.type"),
        ("inputSchema: {items: {$ref: '#/$defs/absent'}}", "inputSchema.items.$ref"),
        ("inputSchema: {pattern: '(?=a)'}", "inputSchema.pattern"),
        ("output: " + "x" * 600_000, ""),
    ],
    ids=lambda value: value[:40],
)
def test_a_problem_outside_the_steps(rest, path):
    assert [problem.path for problem in find_problems(with_steps(A, rest=rest))] == [path]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("run.outcome == 'Canceled'", "run.outcome is never 'Canceled'; it is one of Succeeded, Failed, Cancelled"),
        ("'failed' != run.outcome", "never 'failed'"),
        ("run['outcome'] in ['Failed', 'Timeout']", "never 'Timeout'"),
        ("steps.a.state == 'Completed'", "steps.a.state is never 'Completed'"),
        ("run.failure.step == 'b'", "there is no step 'b'"),
        ("run.outcome == 'Cancelled' && steps.a.state != 'Skipped' && run.failure.step in ['a', null]", None),
        ("steps.a.output.state == 'Completed' || input.exists(run, run.outcome == 'Won')", None),
    ],
)
def test_a_comparison_with_a_value_that_cannot_occur_is_refused(condition, message):
    found = find_problems(with_steps(A, rest=f'finally: [{{name: z, sleep: 1s, when: "${{{condition}}}"}}]'))
    assert [message in problem.message for problem in found] == ([True] if message else [])


def test_a_step_may_read_any_step_before_it_in_a_long_chain():
    steps = [{"name": f"s{n}", "activity": {"name": "x", "input": "${steps.s0.output}"}} for n in range(1, 3000)]
    assert find_problems(DefinitionSpec.model_validate({"steps": [{"name": "s0", "sleep": "1s"}, *steps]})) == []


SCHEMA = yaml.safe_load("""
type: object
additionalProperties: false
properties:
  region: {type: string, default: eu, pattern: '^([a-z]+)+$'}
  lines:
    type: array
    default: []
    items: {type: object, required: [sku], properties: {count: {type: integer, minimum: 1, default: 1}}}
""")


def test_defaults_fill_in_the_input():
    assert checked_input(SCHEMA, None) == {"region": "eu", "lines": []}
    assert checked_input(SCHEMA, {"lines": [{"sku": "a"}]}) == {"region": "eu", "lines": [{"sku": "a", "count": 1}]}
    assert len(checked_input(SCHEMA, {"lines": [{"sku": "a"}] * 10_000})["lines"]) == 10_000


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"lines": [{"sku": "a", "count": 0}]}, r"input.lines\[0\].count: 0 is less than the minimum"),
        ({"lines": [{}]}, "'sku' is a required property"),
        ({"regoin": "us"}, "'regoin' is not a known property"),
        ({"region": "a" * 100 + "!"}, "does not match"),
    ],
)
def test_bad_input(value, message):
    with pytest.raises(BadInput, match=message):
        checked_input(SCHEMA, value)


def test_checking_input_is_bounded():
    with pytest.raises(BadInput, match="too much work"):
        checked_input({"items": {"enum": list(range(10_000))}}, [9999] * 100_000)


def parent_of(child):
    return with_steps(f"name: a, workflow: {{definitionRef: {{name: {child}}}}}")


def start(definition, others=None, *inputs):
    request = StartWorkflowExecutionRequest()
    for data in inputs:
        request.input.payloads.add(metadata={"encoding": b"json/plain"}, data=data)
    prepare_start(request, "top", definition, others or {})
    return request


def test_a_start_carries_the_definition_and_its_descendants_only():
    others = {"child": parent_of("leaf"), "leaf": with_steps(A), "stranger": with_steps(B)}
    assert referenced_definitions(parent_of("child")) == ["child"]
    request = start(parent_of("child"), others)
    assert request.workflow_type.name == "top"
    definition, children, _ = read_header(request.header.fields[names.DEFINITION_HEADER].data)
    assert definition == parent_of("child")
    assert children == {"child": others["child"], "leaf": others["leaf"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((parent_of("x"), {}), "no WorkflowDefinition x"),
        ((parent_of("x"), {"x": with_steps(A, A)}), r"x is invalid: steps\[1\].name"),
        ((with_steps(A, rest="inputSchema: {type: string}"), {}, b"1"), "1 is not of type 'string'"),
        ((with_steps(A), {}, b"1", b"2"), "one input"),
        ((with_steps(A), {}, b"[" * 100_000), "not JSON"),
    ],
)
def test_a_start_is_refused(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        start(*arguments)


def test_only_a_well_formed_and_small_memo_is_a_summary():
    def summary(value):
        return step_summary(Memo(fields={MEMO_KEY: Payload(data=json.dumps(value).encode())}))

    good = {"finished": 0, "total": 1, "steps": [{"name": "a", "state": "Running"}]}
    assert summary(good).steps[0].state == "Running"
    assert summary({**good, "stalled": "x" * 10_000}) is None
    assert summary("text") is None
    assert step_summary(Memo()) is None

"""The checks of groups, loops, templates, locks and caches."""

import json

import pytest
import yaml
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_model.definition import DefinitionSpec, prepare_start, referenced_definitions
from perdure_model.definition.paths import names_step
from perdure_model.definition.plan import MAX_GROUP_DEPTH
from perdure_model.resources.validation import InvalidResource, check
from perdure_protocol.errors import InvalidArgument

A = "{name: a, set: 1}"
TEMPLATE = """
templates:
- name: greet
  inputSchema: {required: [name], properties: {name: {type: string}}, additionalProperties: false}
  set: ${input.name}
"""


def problems(text):
    try:
        check(DefinitionSpec, yaml.safe_load(text))
    except InvalidResource as invalid:
        return [str(error).removeprefix("spec.") for error in invalid.errors]
    return []


def spec(text):
    return DefinitionSpec.model_validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("steps", "path", "message"),
    [
        ("{name: g, steps: [{name: a, slep: 1s}]}", "[0].steps[0].slep", "did you mean sleep?"),
        ("{name: g, steps: [{name: a, set: 1, repeat: {until: x, evry: 1s}}]}", "[0].steps[0].repeat.evry", "every?"),
        ("{name: g, steps: []}", "[0].steps", "at least 1 item"),
        (f"{{name: g, set: 1, steps: [{A}]}}", "[0]", "has set and steps"),
        (f"{{name: g, steps: [{A}, {A}]}}", "[0].steps[1].name", "another step is named a"),
        (f"{A}, {{name: g, steps: [{A}]}}", "[1].steps[0].name", "another step is named a"),
        (f"{{name: g, steps: [{A}]}}, {{name: b, set: '${{steps.a.output}}'}}", "[1].set", "no step 'a'"),
        (
            f"{{name: g, steps: [{{name: b, set: '${{steps.a.output}}'}}]}}, {A}",
            "[0].steps[0].set",
            "not have finished",
        ),
        (f"{A}, {{name: g, steps: [{{name: b, set: 1, dependsOn: [a]}}]}}", "[1].steps[0].dependsOn[0]", "in steps[1]"),
        ("{name: a, set: 1, output: 1}", "[0].output", "only a group"),
        ("{name: a, set: 1, failFast: false}", "[0].failFast", "forEach.failFast"),
        ("{name: a, set: '${group.outcome}'}", "[0].set", "only in the finally of a step or a group"),
        ("{name: a, set: 1, finally: [{name: b, set: '${run.outcome}'}]}", "[0].finally[0].set", "group.outcome"),
        ("{name: a, set: 1, finally: [{name: b, set: '${group.outcome == 1}'}]}", "[0].finally[0].set", "is never"),
        ("{name: a, set: '${iteration}'}", "[0].set", "only inside a step that has repeat"),
        ("{name: a, set: 1, repeat: {until: done}}", "[0].repeat.until", "must be one expression"),
        ("{name: a, set: 1, repeat: {until: '${true}', limit: -1}}", "[0].repeat.limit", "greater than or equal to 0"),
        ("{name: a, set: 1, repeat: {until: '${true}', every: soon}}", "[0].repeat.every", "not a duration"),
        (f"{A}, {{name: b, set: 1, dependsOn: [a.Suceeded]}}", "[1].dependsOn[0]", "did you mean Succeeded?"),
        (f"{A}, {{name: b, set: 1, dependsOn: [a.Failed]}}", "[1].dependsOn[0]", "give it continueOnError"),
        ("{name: a, sleep: 1s, retry: {when: '${error.code == 1}'}}", "[0].retry.when", "error.exitCode"),
        ("{name: a, activity: {name: x, retry: {when: '${true}'}}}", "[0].activity.retry.when", "nonRetryableErrors"),
        ("{name: a, waitForSignal: {name: x, default: 1}}", "[0].waitForSignal.default", "needs a timeout"),
        ("{name: a, set: '${configMaps[input.name]}'}", "[0].set", "name the ConfigMap"),
        ("{name: a, set: 1, lock: {name: '${itme}'}}", "[0].lock.name", "no variable itme"),
        ("{name: a, set: 1, lock: {name: x, limit: 0}}", "[0].lock.limit", "from 1 to 1000"),
        ("{name: a, set: 1, lock: {name: x, limit: '2'}}", "[0].lock.limit", "a whole number"),
        ("{name: a, sleep: 1s, retry: {when: '${lastRetry}'}}", "[0].retry.when", "also has attempt"),
        ("{name: a, set: 1, failWhen: broken}", "[0].failWhen", "must be one expression"),
        ("{name: a, set: 1, failWhen: '${steps.b.output}'}", "[0].failWhen", "no step 'b'"),
        ("{name: a, sleep: 1s, retry: {when: '${item}'}}", "[0].retry.when", "only inside a step that has forEach"),
        (
            "{name: a, set: 1, compensate: {sleep: 1s, retry: {when: '${input}'}}}",
            "[0].compensate.retry.when",
            "sees only attempt",
        ),
        ("{name: a, set: 1, cache: {maxAge: 1h}}", "[0].cache.key", "required"),
        ("{name: a, set: 1, cache: {key: 1}, compensate: {set: 1}}", "[0].cache", "cannot go with compensate"),
        ("{name: a, volume: {size: 1Gi}, cache: {key: 1}}", "[0].cache", "gone when its group ends"),
        ("{name: a, service: {image: db}, cache: {key: 1}}", "[0].cache", "gone when its group ends"),
        ("{name: a, use: {template: gret}}", "[0].use.template", "did you mean greet?"),
        ("{name: a, use: {template: greet, input: {name: 1}}}", "[0].use.input", "1 is not of type 'string'"),
        ("{name: a, use: {template: greet, input: {nam: '${1}'}}}", "[0].use.input", "did you mean name?"),
        ("{name: a, use: {template: x, definitionRef: {name: '${a}'}}}", "[0].use.definitionRef.name", "expression"),
    ],
)
def test_a_problem_is_reported_with_its_path(steps, path, message):
    (problem,) = problems(f"{TEMPLATE}steps: [{steps}]")
    assert problem.startswith(f"steps{path}: ")
    assert message in problem


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{}", "steps: this field is required"),
        (f"templates: [{A}, {A}]", "templates[1].name: another template is named a"),
        ("templates: [{name: a, set: 1, dependsOn: []}]", "templates[0].dependsOn: belongs on the step"),
        ("templates: [{name: a, set: 1, inputschema: {}}]", "templates[0].inputschema: unknown field; did you mean"),
        ("templates: [{name: a, set: 1, inputSchema: {type: text}}]", "templates[0].inputSchema.type"),
        (f"{{steps: [{A}], templates: [{{name: t, set: '${{steps.a.output}}'}}]}}", "templates[0].set: "),
        (
            "{shared: true, steps: [{name: a, workflow: {definitionRef: {name: x}}}]}",
            "steps[0].workflow.definitionRef: needs a namespace",
        ),
    ],
)
def test_templates_and_sharing_are_checked(text, problem):
    (found,) = problems(text)
    assert found.startswith(problem)


@pytest.mark.parametrize("action", ["volume: {size: 1Gi}", "service: {image: db}"])
@pytest.mark.parametrize("cached", ["GROUP", "use: {template: outer}"])
def test_a_cache_may_hold_no_volume_or_service_that_is_passed_outwards(action, cached):
    def with_output_of(name):
        steps = f"[{{name: v, {action}}}, {{name: b, set: 1, when: '${{steps.v.output != null}}'}}]"
        group = f"steps: {steps}, output: {{it: '${{steps.{name}.output}}'}}"
        templates = f"[{{name: outer, use: {{template: inner}}}}, {{name: inner, {group}}}]"
        return f"{{templates: {templates}, steps: [{{name: a, cache: {{key: 1}}, {cached.replace('GROUP', group)}}}]}}"

    (problem,) = problems(with_output_of("v"))
    assert problem.startswith("steps[0].cache: cannot keep a volume or a service")
    assert not problems(with_output_of("b"))


def nested(depth):
    step = {"name": "leaf", "set": 1}
    for level in range(depth):
        step = {"name": f"g{level}", "steps": [step]}
    return {"steps": [step]}


def test_groups_nest_to_a_limit():
    assert not problems(json.dumps(nested(MAX_GROUP_DEPTH)))
    (problem,) = problems(json.dumps(nested(MAX_GROUP_DEPTH + 1)))
    assert f"groups may be nested {MAX_GROUP_DEPTH} deep" in problem
    for depth in (100, 5000):
        with pytest.raises(InvalidResource, match="nested"):
            check(DefinitionSpec, nested(depth))


def test_groups_side_by_side_may_use_the_same_names():
    assert not problems(f"steps: [{{name: a, steps: [{A}]}}, {{name: b, steps: [{{name: b, set: 1}}]}}]")


USES = "steps: [{name: g, steps: [{name: a, use: {template: %s, definitionRef: {name: x, namespace: far}}}]}]"


@pytest.mark.parametrize(
    ("text", "library", "message"),
    [
        (USES % "t", "templates: [{name: t, set: 1}]", "There is no shared WorkflowDefinition far/x"),
        (USES % "u", "{shared: true, templates: [{name: t, set: 1}]}", "use.template: there is no template u"),
        (
            "steps: [{name: a, workflow: {definitionRef: {name: x, namespace: far}}}]",
            "{shared: true, templates: [{name: t, set: 1}]}",
            "far/x has only templates",
        ),
        ("templates: [{name: t, set: 1}]", f"steps: [{A}]", "has only templates, so it cannot be started"),
    ],
)
def test_a_start_is_refused(text, library, message):
    with pytest.raises(InvalidArgument, match=message):
        prepare_start(StartWorkflowExecutionRequest(), "top", spec(text), {"far/x": spec(library)})


def test_references_are_found_at_any_depth():
    assert referenced_definitions(spec(USES % "t")) == ["far/x"]


@pytest.mark.parametrize(
    ("wanted", "is_named"),
    [
        *((wanted, True) for wanted in ("a", "a[3]", "a/b", "a[3]/b", "a/b#2", "a[3]/b#2/c")),
        *((wanted, False) for wanted in ("", "b", "a[30]", "a/c", "a/b#1", "a/b/c/d", "a/b[3]")),
    ],
)
def test_a_path_is_named_with_or_without_its_numbers(wanted, is_named):
    assert names_step("a[3]/b#2/c", wanted) == is_named


@pytest.mark.parametrize(
    ("defaults", "problem"),
    [
        ("timeout: 0s", "stepDefaults.timeout: must be at least 1ms"),
        ("retry: {initialInterval: 0s}", "stepDefaults: retry.initialInterval must be more than zero"),
        ("timout: 1s", "stepDefaults.timout: unknown field; did you mean timeout?"),
    ],
)
def test_a_problem_in_the_step_defaults_is_reported_once(defaults, problem):
    steps = "[{name: a, activity: {name: x}}, {name: b, activity: {name: x}}]"
    [found] = problems(f"{{stepDefaults: {{{defaults}}}, steps: {steps}}}")
    assert found.startswith(problem)

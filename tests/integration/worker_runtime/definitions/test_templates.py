"""Templates, within a definition and across definitions, and recursion."""

import pytest

from perdure.definitions import groups
from tests.integration.worker_runtime.definitions.conftest import summaries

LIBRARY = """
shared: true
templates:
- name: greet
  inputSchema: {type: object, required: [name], properties: {name: {type: string}, word: {default: Hello}}}
  use: {template: say, input: "${input.word}, ${input.name}"}
- name: say
  activity: {name: note, input: "${input}"}
  compensate: {activity: {name: note, input: "unsay ${steps.say.output}"}}
"""
GREET = "template: greet, definitionRef: {name: words, namespace: platform}"


async def test_a_template_of_another_definition_uses_that_definitions_templates(engine):
    handle = await engine.start(
        f"""
        templates: [{{name: say, fail: {{message: The wrong one}}}}]
        steps:
        - {{name: a, use: {{{GREET}, input: {{name: Ada}}}}}}
        - {{name: b, forEach: {{items: [Hi]}}, use: {{{GREET}, input: {{name: Bo, word: "${{item}}"}}}}}}
        - {{name: c, use: {{{GREET}, input: {{name: "${{size(steps.b.output)}}"}}}}}}
        """,
        others={"platform/words": LIBRARY},
    )
    failure = await engine.failure(handle)
    assert failure.type == "InvalidInput"
    assert failure.message.startswith("Step c failed: The input does not suit the template greet: input.name: 1 is not")
    assert engine.log == ["Hello, Ada", "Hi, Bo", "unsay Hi, Bo", "unsay Hello, Ada"]
    assert (await summaries(handle))[:2] == ["a", "b[0]"]
    assert await engine.states(handle) == {"a": "Compensated", "b": "Compensated", "c": "Failed"}


COUNT_DOWN = """
templates:
- name: depth
  steps:
  - {name: deeper-and-deeper, when: "${input > 1}", use: {template: depth, input: "${input - 1}"}}
  - {name: bottom, when: "${input == 1}", activity: {name: note, input: 1}}
  output: "${input == 1 ? steps.bottom.output : steps['deeper-and-deeper'].output + 1}"
steps: [{name: top, use: {template: depth, input: "${input}"}}]
output: ${steps.top.output}
"""


async def test_a_template_uses_itself_up_to_the_limit(engine):
    handle = await engine.start(COUNT_DOWN, groups.MAX_TEMPLATE_DEPTH)
    assert await engine.result(handle) == groups.MAX_TEMPLATE_DEPTH
    (path,) = await summaries(handle)
    assert len(path) <= 200 and path.startswith("top/deeper") and path.endswith("/bottom")
    failure = await engine.failure(await engine.start(COUNT_DOWN, groups.MAX_TEMPLATE_DEPTH + 1))
    assert failure.type == "RecursionLimit"


async def test_a_runaway_recursion_is_not_retried_at_each_level(engine):
    handle = await engine.start("""
    templates: [{name: t, use: {template: t}, retry: {initialInterval: 1h}}]
    steps: [{name: a, use: {template: t}}]
    """)
    assert (await engine.failure(handle)).type == "RecursionLimit"


async def test_a_definition_runs_itself_as_a_child(engine):
    definition = """
    steps: [{name: rest, when: "${input > 0}", workflow: {definitionRef: {name: sum}, input: "${input - 1}"}}]
    output: "${input > 0 ? input + steps.rest.output : 0}"
    """
    assert await engine.run(definition, 3, others={"sum": definition}) == 6


async def test_a_shared_definition_runs_as_a_child_in_the_callers_namespace(engine):
    child = "{shared: true, steps: [{name: a, set: 1}], output: '${[run.name, run.namespace]}'}"
    result = await engine.run(
        "{steps: [{name: a, workflow: {definitionRef: {name: x, namespace: far}}}], output: '${steps.a.output}'}",
        others={"far/x": child},
    )
    assert result == ["x", "default"]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_compensation_uses_a_template(engine, nested):
    step = "{name: a, set: 7, compensate: {use: {template: undo, input: '${steps.a.output}'}}}"
    handle = await engine.start(f"""
    templates:
    - name: undo
      steps:
      - {{name: x, activity: {{name: note, input: "${{input}}"}}, compensate: {{activity: {{name: note}}}}}}
      - {{name: z, activity: {{name: note, input: done}}}}
    steps: [{f"{{name: g, steps: [{step}]}}" if nested else step}, {{name: b, fail: {{message: Broken}}}}]
    """)
    await engine.failure(handle)
    assert engine.log == [7, "done"]

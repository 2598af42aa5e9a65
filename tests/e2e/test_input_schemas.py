"""An input schema keeps its references and its nulls on the way through kubectl and the API server."""

import pytest

from tests.e2e.stack import EXECUTION, QUEUE

STEPS = """{
  inputSchema: {
    $schema: "https://json-schema.org/draft/2020-12/schema",
    $id: "https://example.com/order",
    properties: {lines: {uniqueItems: true, items: {$ref: "#/$defs/line"}}},
    $defs: {line: {properties: {note: {type: [string, "null"], default: null}}}}},
  steps: [{name: a, sleep: 1ms}],
  output: "${input.lines[0].note == null}"}"""


@pytest.mark.parametrize(
    ("name", "verb"), [("applied", ["apply"]), ("server-side", ["apply", "--server-side"]), ("created", ["create"])]
)
def test_a_null_default_survives(namespace, worker, name, verb):
    head = "apiVersion: perdure.io/v1alpha1\nkind: Workflow"
    run = f"taskQueue: {QUEUE}, input: {{lines: [{{}}]}}"
    documents = [
        f"{head}Definition\nmetadata: {{name: {name}}}\nspec: {STEPS}",
        f"{head}Execution\nmetadata: {{name: {name}}}\nspec: {{{run}, definitionRef: {{name: {name}}}}}",
        f"{head}Execution\nmetadata: {{name: {name}-inline}}\nspec: {{{run}, definition: {STEPS}}}",
    ]
    namespace.kubectl(*verb, "-f", "-", input="\n---\n".join(documents))
    for execution in (name, f"{name}-inline"):
        assert namespace.wait_for(execution, "Complete", kind=EXECUTION)["status"]["result"] is True

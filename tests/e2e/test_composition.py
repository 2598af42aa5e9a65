"""Groups, templates, shared definitions and ConfigMaps, as resources on a real API server."""

import pytest
import yaml

from tests.e2e.stack import DEFINITION, EXECUTION, QUEUE, Namespace, condition
from tests.e2e.step_support import worker_kubeconfig

LIBRARY = """
shared: true
templates:
- name: greet
  inputSchema: {type: object, properties: {name: {type: string}}}
  steps: [{name: words, set: "${configMaps.settings.greeting}, ${input.name}"}]
  output: ${steps.words.output}
"""
PIPELINE = """
steps:
- name: each
  forEach: {items: [Ada, Bo]}
  lock: {name: one-at-a-time}
  steps:
  - {name: greet, use: {template: greet, definitionRef: {name: words, namespace: %s}, input: {name: "${item}"}}}
  - name: inner
    steps: [{name: count, set: "${iteration}"}]
    repeat: {until: "${iteration == 1}"}
  output: ${steps.greet.output}
output: ${steps.each.output}
"""


@pytest.fixture
def platform(cluster, crds):
    made = Namespace(cluster)
    yield made
    made.close()


def test_nested_steps_use_a_shared_template_that_reads_the_callers_config_map(stack, namespace, platform):
    settings = {"metadata": {"name": "settings"}, "data": {"greeting": "Hello"}}
    namespace.core.create_namespaced_config_map(namespace.name, settings)
    kubeconfig = worker_kubeconfig(namespace, stack.directory / "composition-kubeconfig", ["none"])
    namespace.create(DEFINITION, "pipeline", yaml.safe_load(PIPELINE % platform.name))
    namespace.create(EXECUTION, "run", {"taskQueue": QUEUE, "definitionRef": {"name": "pipeline"}})
    namespace.wait_for("run", "Ready", "WaitingForDefinition", status="False")
    platform.create(DEFINITION, "words", yaml.safe_load(LIBRARY))
    with stack.worker(namespace, env={"KUBECONFIG": kubeconfig}):
        status = namespace.wait_for("run", "Complete")["status"]
    assert (status["result"], status["progress"]) == (["Hello, Ada", "Hello, Bo"], "1/1")
    assert status["steps"] == [
        {"name": "each", "state": "Succeeded", "items": "2/2"},
        {"name": "each/greet", "state": "Succeeded", "finished": 2},
        {"name": "each/inner", "state": "Succeeded", "finished": 2, "iteration": 1},
        {"name": "each/inner/count", "state": "Succeeded", "finished": 4},
    ]


def test_the_operator_reports_a_misspelt_field_inside_a_group(stack, namespace):
    namespace.create(DEFINITION, "typo", {"steps": [{"name": "g", "steps": [{"name": "a", "slep": "1s"}]}]})
    invalid = namespace.wait_for("typo", "Ready", "InvalidSpec", kind=DEFINITION, status="False")
    assert "spec.steps[0].steps[0].slep: unknown field; did you mean sleep?" in condition(invalid, "Ready")["message"]

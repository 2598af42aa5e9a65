import pytest
import yaml

from perdure.definitions.containers import pods
from perdure_model.definition import DefinitionSpec, find_problems


def problems_in(template, place="%s"):
    action = f"job: {{template: {template}}}"
    spec = DefinitionSpec.model_validate(yaml.safe_load(f"steps: [{{name: a, {place % action}}}]"))
    return [str(problem) for problem in find_problems(spec)]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ("comand: [ls]", "comand: unknown field; did you mean command?"),
        ("working_dir: /", "working_dir: unknown field; did you mean workingDir?"),
        ("env: [{name: A, valueFrom: {secretKeyRef: {nme: b}}}]", "env[0].valueFrom.secretKeyRef.nme: unknown field"),
        ("resources: {claims: [{nme: gpu}]}", "resources.claims[0].nme: unknown field"),
        ("env: {A: b}", "env: must be a list"),
        ("securityContext: [a]", "securityContext: must be a mapping"),
        ("resources: {limits: {cpu: {max: 1}}}", "resources.limits.cpu: must be a single value"),
    ],
)
def test_a_wrong_field_of_a_container_is_reported(fields, problem):
    [found] = problems_in(f"{{spec: {{containers: [{{name: main, {fields}}}]}}}}")
    assert found.startswith(f"steps[0].job.template.spec.containers[0].{problem}")


def test_every_level_of_a_compensation_is_checked():
    template = "{kind: Pod, metadata: {lables: {}}, spec: {containers: [{}], volumes: [{emptydir: {}}]}}"
    found = problems_in(template, "sleep: 1s, compensate: {%s}")
    assert [each.partition(":")[0].removeprefix("steps[0].compensate.job.template.") for each in found] == [
        "kind",
        "metadata.lables",
        "spec.volumes[0].emptydir",
    ]


def test_free_keys_numbers_and_expressions_pass():
    template = """{metadata: {labels: {any: thing}}, spec: {tolerations: '${input}', containers: [{
        name: main, args: null, resources: {limits: {cpu: 1, example.com/gpu: 2}}, env: ['${input}'],
        readinessProbe: {exec: {command: [ls]}, httpGet: {port: 80}}, securityContext: '${input}'}]}}"""
    assert problems_in(template) == []


def ended(name, code):
    return {"name": name, "state": {"terminated": {"exitCode": code, "reason": "Error"}}}


@pytest.mark.parametrize(
    ("setup", "main", "blamed"),
    [
        (0, ended("main", 7), ("main", "container main exited with code 7 (Error)", 7)),
        (3, {"name": "main", "state": {"waiting": {}}}, ("setup", "container setup exited with code 3 (Error)", 3)),
    ],
)
def test_a_sidecar_is_not_blamed_for_a_failure(setup, main, blamed):
    pod = {
        "spec": {
            "initContainers": [{"name": "proxy", "restartPolicy": "Always"}, {"name": "setup"}],
            "containers": [{"name": "main"}],
        },
        "status": {"initContainerStatuses": [ended("proxy", 143), ended("setup", setup)], "containerStatuses": [main]},
    }
    assert pods.ending(pod, "main") == blamed

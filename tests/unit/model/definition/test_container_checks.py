import pytest
import yaml

from perdure_model.definition import DefinitionSpec, find_problems

GIVES = "outputs: [{name: a, path: /out/a}]"
OBJECT = "manifest: {apiVersion: v1, kind: Pod, metadata: {name: a}}"


def problems_in(action, more=""):
    spec = DefinitionSpec.model_validate(
        yaml.safe_load(f"steps: [{{name: a, {action}}}, {{name: b, {action}}}]\n{more}")
    )
    return [str(problem) for problem in find_problems(spec) if not problem.path.startswith("steps[1]")]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ("source: 'echo ${input.name}'", "source: takes no expressions"),
        (f"source: {'x' * 205_000}", "source: is larger than 200 KiB"),
        ("command: [python, -c, 'print(${input})']", "command[2]: a value here could run as code"),
        ("env: {A: 'Bearer ${secrets.api.token}'}", "env.A: a Secret must be the whole value"),
        ("env: {A: '${inptu}'}", "env.A: ${inptu}: there is no variable"),
        ("env: {'A=B': c}", "env.A=B: is not the name"),
        ("result: stdout", "result: stdout needs a source or a command"),
        ("result: stdot", "result: 'stdot' must be an absolute path"),
        ("result: /out.json", "result: must be in a directory"),
        ("format: json", "format: goes with result"),
        ("resources: {limts: {}}", "resources.limts: unknown field; did you mean limits?"),
        ("pod: {spec: {nodeSelectr: {}}}", "pod.spec.nodeSelectr: unknown field; did you mean nodeSelector?"),
        ("pod: {container: {envFom: []}}", "pod.container.envFom: unknown field; did you mean envFrom?"),
        ("pod: {spec: {containers: [{}]}}", "pod.spec.containers: cannot be set here"),
        (f"pod: {{container: {{lifecycle: {{}}}}}}, {GIVES}", "pod.container.lifecycle: cannot be set"),
        ("mounts: {work: claim}", "mounts: 'work' must be an absolute path"),
        ("inputs: [{path: /a/../b, text: x}]", "inputs[0].path: '/a/../b' must be an absolute path"),
        ("inputs: [{path: /perdure/script, text: x}]", "inputs[0].path: /perdure is reserved"),
        ("inputs: [{path: /a, text: x}, {path: /a, text: y}]", "inputs[1].path: another has the path /a"),
        ("inputs: [{path: /a}]", "inputs[0]: needs exactly one of from, text, url, bucket and git"),
        ("inputs: [{path: /a, from: build.app}]", "inputs[0].from: must be one expression"),
        ("inputs: [{path: /a, text: x, depth: 1}]", "inputs[0].depth: goes with git, not with text"),
        ("inputs: [{path: /a, url: 'https://a/b', sha256: ABC}]", "inputs[0].sha256: must be 64 hexadecimal"),
        ("inputs: [{path: /a, git: 'git@example.com:a'}]", "inputs[0].git: must begin with http://"),
        ("inputs: [{path: /a, git: '${input}', secret: s}]", "inputs[0].git: an expression chooses the host"),
        ("inputs: [{path: /a, bucket: 'file:///etc'}]", "inputs[0].bucket: must begin with s3://"),
        ("inputs: [{path: /a, bucket: 'storage://a', secret: s}]", "inputs[0].secret: is not for storage://"),
        ("inputs: [{path: /a, bucket: 'storage://../a'}]", "inputs[0].bucket: cannot have .. in its key"),
        ("outputs: [{name: a, path: /a/}, {name: a, path: /b/}]", "outputs[1].name: another has the name a"),
        ("outputs: [{name: a, path: /a/, secret: s}]", "outputs[0].secret: goes with bucket"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_script_is_reported_with_its_path(fields, problem):
    [found] = problems_in(f"script: {{image: i, {fields}}}")
    assert found.startswith(f"steps[0].script.{problem}")


@pytest.mark.parametrize(
    ("action", "problem"),
    [
        (f"job: {{template: {{spec: {{containers: [{{}}, {{}}]}}}}, {GIVES}}}", "a job with outputs has one container"),
        ("volume: {size: 10GB}", "volume.size: '10GB' is not a size"),
        ("resource: {manifest: {apiVersion: v1, metadata: {name: a}}}", "manifest.kind: is required"),
        ("resource: {manifest: {apiVersion: v1, kind: Pod, metadata: {generateName: a}}}", "metadata: needs name"),
        (f"resource: {{{OBJECT}, until: '${{input.ready}}'}}", "until: ${input.ready}: the only variable here is obj"),
        (f"resource: {{{OBJECT}, until: status.ready}}", "until: must be one expression"),
        (f"resource: {{{OBJECT}, failWhen: '${{object.x}}'}}", "failWhen: goes with until or condition"),
        (f"resource: {{{OBJECT}, jsonPatch: [{{}}]}}", "jsonPatch: goes with action: patch"),
        (f"resource: {{{OBJECT}, action: get, owned: true}}", "owned: goes with action: create or apply"),
        (f"resource: {{{OBJECT}, selector: a=b}}", "selector: goes with action: get or delete"),
        (f"resource: {{{OBJECT}, action: get, selector: a=b}}", "selector: takes the place of metadata.name"),
        ("resource: {manifest: {apiVersion: v1, kind: Pod}, action: delete, selector: ''}", "match every object"),
        (f"resource: {{{OBJECT}, action: delete, condition: Ready}}", "a delete waits until the object has gone"),
    ],
)
def test_a_wrong_step_of_another_kind_is_reported(action, problem):
    [found] = problems_in(action)
    assert problem in found


@pytest.mark.parametrize(
    ("defaults", "problem"),
    [
        ("{spec: {tolerashuns: []}}", "podDefaults.spec.tolerashuns: unknown field; did you mean tolerations?"),
        ("{metadata: {labels: {a: '${nothing}'}}}", "podDefaults.metadata.labels.a: ${nothing}: there is no variable"),
        (f"{{metadata: {{labels: {{a: {'x' * 17_000}}}}}}}", "podDefaults: is larger than 16 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_problem_in_the_pod_defaults_is_reported_once(defaults, problem):
    [found] = problems_in("script: {image: i}", f"podDefaults: {defaults}")
    assert found.startswith(problem)


def test_a_source_may_use_its_own_languages_braces():
    assert problems_in("script: {image: i, source: 'echo ${HOME} ${item:-1}'}") == []
    assert problems_in("script: {image: i, command: [node], source: 'console.log(`${input.name}`)'}") == []


@pytest.mark.parametrize(
    ("read", "problem"),
    [("artifacts.aa", "gives no artifact 'aa'; did you mean a?"), ("a", "its output has result and artifacts")],
)
def test_an_artifact_that_a_step_does_not_give_is_reported(read, problem):
    output = f"output: ['${{steps.a.output.{read}}}', '${{steps.a.output.artifacts.a.size}}']"
    [found] = problems_in(f"script: {{image: i, {GIVES}}}", output)
    assert found.startswith("output[0]") and found.endswith(problem)

import json
import textwrap

import pytest

from perdure_model.resources.documents import UnreadableError, read_documents
from perdure_model.resources.manifests import load_manifests

HELLO = """\
apiVersion: perdure.io/v1alpha1
kind: WorkflowExecution
metadata:
  name: hello-ada
spec:
  workflowType: hello
  taskQueue: greetings
  input: Adá
"""
HELLO_VALUE = read_documents(HELLO.encode())[0].value
AS_KUBECTL_PRINTS = HELLO.replace(
    "metadata:\n",
    """\
metadata:
  creationTimestamp: "2026-01-01T00:00:00Z"
  finalizers: [perdure.io/engine]
  generation: 1
  managedFields: [{manager: kubectl}]
  resourceVersion: "7"
  uid: 0c0ffee0
""",
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        path = tmp_path / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_manifests([path.relative_to(tmp_path)])

    return load


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(f"---\n# nothing\n---\n{HELLO}---\n\n---\n", id="empty documents"),
        pytest.param(HELLO.encode("utf-8-sig"), id="BOM"),
        pytest.param(HELLO.encode("utf-16"), id="UTF-16"),
        pytest.param(HELLO.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(json.dumps(HELLO_VALUE, indent="\t"), id="JSON with tabs"),
        pytest.param(json.dumps({"apiVersion": "v1", "kind": "List", "items": [HELLO_VALUE]}), id="List"),
        pytest.param(AS_KUBECTL_PRINTS + "status: {phase: Complete, result: old}\n", id="kubectl get"),
        pytest.param(HELLO + "---\napiVersion: v1\nkind: Namespace\nmetadata: {name: a}\n", id="another kind"),
        pytest.param(HELLO + "  retry:\n", id="empty field"),
    ],
)
def test_the_forms_of_a_file_mean_the_same(load, content):
    loaded = load(content)
    assert loaded.errors == []
    [manifest] = loaded.resources
    assert (manifest.metadata.name, manifest.metadata.namespace) == ("hello-ada", "default")
    assert manifest.spec == load(HELLO).resources[0].spec
    assert manifest.spec.arguments == ["Adá"]


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("input:", "inptu:", ":8: WorkflowExecution/hello-ada: spec.inptu: unknown field; did you mean input?"),
        ("greetings", "42", ":7: WorkflowExecution/hello-ada: spec.taskQueue: expected text, not 42; put it in quotes"),
        ("  taskQueue: greetings\n", "", ":5: WorkflowExecution/hello-ada: spec: taskQueue is required with"),
        ("input: Adá", "runTimeout: 5", "spec.runTimeout: 5 is not a duration such as"),
        ("input: Adá", "input: 1\n  args: [1]", "spec: set input or args, not both"),
        ("input: Adá", "idReusePolicy: Never", "spec.idReusePolicy: it should be 'AllowDuplicate'"),
        ("input: Adá", "definitionRef: {name: a}", "set exactly one of workflowType, definitionRef and definition"),
        ("hello-ada", "Hello_Ada", ":4: WorkflowExecution/Hello_Ada: metadata.name: 'Hello_Ada' must be"),
        ("hello-ada", '"two\\nlines"', r"WorkflowExecution/two\nlines: metadata.name"),
        ("hello-ada", "a\n  annotations: {my note: b}", "'my note' must be an annotation key"),
        ("WorkflowExecution", "WorkflowExecutoin", "kind: unknown kind WorkflowExecutoin; did you mean WorkflowExec"),
        ("v1alpha1", "v1", ":1: WorkflowExecution/hello-ada: apiVersion: expected perdure.io/v1alpha1"),
        ("spec:", "sepc:", "sepc: unknown field; did you mean spec?"),
        ("kind: WorkflowExecution\n", "", "kind: this field is required"),
        ("  input: Adá", "\tinput: Adá", ":8: invalid YAML"),
        ("kind: W", "kind:\xa0W", "the file has a no-break space"),
        ("spec:\n", "// A comment\nspec:\n", "a comment begins with #"),
        ("input: Adá", "taskQueue: again", ":8: the key 'taskQueue' appears twice"),
        ("Adá", ".inf", ":8: .inf is not a number that JSON can hold"),
        (HELLO, "- a list", "expected a resource"),
        (
            HELLO,
            f"{HELLO}---\n{HELLO}",
            ":13: WorkflowExecution/hello-ada: metadata.name: it is already used in run.yaml",
        ),
    ],
)
def test_a_fault_names_the_file_the_field_and_the_cause(load, old, new, error):
    first = load(HELLO.replace(old, new)).errors[0]
    assert first.startswith("run.yaml:")
    assert error in first


def test_the_steps_of_an_inline_definition_are_checked(load):
    steps = "definition:\n    steps:\n      - name: a\n        sleep: 1s\n        dependsOn: [b]"
    [error] = load(HELLO.replace("workflowType: hello", steps)).errors
    assert error.startswith("run.yaml:10: WorkflowExecution/hello-ada: spec.definition.steps[0].dependsOn[0]: ")


@pytest.mark.parametrize(
    ("timing", "error"),
    [
        ("cron: 61 * * * *", "spec.cron: '61 * * * *': bad minute"),
        ("cron: '* * * *'", "spec.cron: it needs five fields"),
        ("cron: 0 0 L * *", "spec.cron: "),
        ("every: 500ms", "spec.every: 500ms is not a whole number of seconds"),
        ("every: 1h, timeZone: Mars/Olympus", "spec.timeZone: 'Mars/Olympus' is not a time zone"),
        ("every: 1h, cron: '@daily'", "set exactly one of cron, crons and every"),
        ("cron: ['@daily', '@hourly']", "spec.cron: it takes one line; for a list of them, use crons"),
        ("crons: ['@daily', '61 * * * *']", "spec.crons[1]: '61 * * * *': bad minute"),
        ("crons: []", "spec.crons: "),
        ("every: 1h, when: 'schedule.failed < 3'", "spec.when: must be one expression"),
        ("every: 1h, when: '${schedule.faild < 3}'", "did you mean schedule.failed?"),
        ("every: 1h, when: '${1 <}'", "spec.when: "),
    ],
)
def test_a_schedules_times_are_checked(load, timing, error):
    schedule = f"""
        apiVersion: perdure.io/v1alpha1
        kind: WorkflowSchedule
        metadata: {{name: nightly}}
        spec: {{{timing}, template: {{spec: {{workflowType: a, taskQueue: b}}}}}}
    """
    [found] = load(textwrap.dedent(schedule)).errors
    assert error in found


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "latin.yaml").write_bytes(HELLO.encode("latin-1"))
    assert load_manifests([tmp_path, tmp_path / "absent.yaml"]).errors == [
        f"{tmp_path}/latin.yaml:8: the file is not UTF-8",
        f"{tmp_path}/absent.yaml: No such file or directory",
    ]


def test_anchors_cannot_expand_without_bound():
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12))
    with pytest.raises(UnreadableError, match="expands to more than"):
        read_documents(f"a0: &a0 []\n{levels}".encode())
    with pytest.raises(UnreadableError, match="contains itself"):
        read_documents(b"&a [*a]")

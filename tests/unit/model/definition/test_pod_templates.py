import re
import subprocess

import pytest

from perdure_model.definition.containers.pod_template import pod_template
from perdure_model.definition.expression.meter import CostMeter
from perdure_model.definition.template import CompileContext, TemplateCompiler, render

AWKWARD = """a  b'; echo no; "$(echo no)" `echo no` $(HOME) $$ * \\"""


def container(value=AWKWARD, **fields):
    problems = []
    template = pod_template(
        {"spec": {"containers": [fields]}}, "job", TemplateCompiler(CompileContext(problems), lambda read: None)
    )
    return problems or render(template, {"input": value}, CostMeter())["spec"]["containers"][0]


def as_the_kubelet_expands(text):
    assert not re.search(r"\$\(HOME\)", text.replace("$$", ""))
    return text.replace("$$", "$")


@pytest.mark.parametrize(
    "script",
    [
        "printf %s ${input}",
        'printf %s "${input}"',
        "printf %s '${input}'",
        "# it's a comment\nprintf %s ${input}",
        'true "it\'s # \\" fine"; printf %s ${input}',
        'printf %s "$(printf %s ${input})"',
        "true $((1 + (2))) $${HOME}; printf %s ${input}",
    ],
)
def test_a_value_in_a_shell_script_is_one_word_and_never_code(script):
    made = container(command=["/bin/sh", "-o", "errexit", "-ec"], args=[script])
    env = {each["name"]: as_the_kubelet_expands(each["value"]) for each in made["env"]}
    assert subprocess.check_output([*made["command"], *made["args"]], env=env, text=True) == AWKWARD


@pytest.mark.parametrize("before", [["-config"], ["nginx", "-c"], ["sh", "start.sh", "-c"], ["sh", "-c", "true"]])
def test_an_argument_that_is_not_a_script_is_left_as_it_is(before):
    assert container("a b", args=[*before, "${input}.conf"])["args"][-1] == "a b.conf"


def test_values_in_arguments_and_variables_are_text_that_kubernetes_leaves_alone():
    made = container(
        {"n": 3, "text": "$(HOME)"},
        command=["run", "$(OWN)", "--n=${input.n}", "${input.n}"],
        args="${[input.text]}",
        env=[{"name": "A", "value": "${input.text}"}, {"name": "B", "value": "${input}"}],
    )
    assert made["command"] == ["run", "$(OWN)", "--n=3", "3"]
    assert made["args"] == ["$$(HOME)"]
    assert [each["value"] for each in made["env"]] == ["$$(HOME)", '{"n":3,"text":"$$(HOME)"}']


@pytest.mark.parametrize(
    "command",
    [
        ["python3", "-c", "print(${input})"],
        ["-c", "echo ${input}"],
        ["psql", "shop", "-c", "select ${input}"],
        ["sh", "-c", "cat <<END\n${input}\nEND"],
        ["bash", "-c", "echo $((${input} + 1))"],
    ],
)
def test_a_value_that_cannot_be_kept_from_running_is_refused(command):
    [problem] = container(command=command)
    assert problem.path == f"job.spec.containers[0].command[{len(command) - 1}]"
    assert " env" in problem.message

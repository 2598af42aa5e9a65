import json
import re
import subprocess
import sys


def tour(*options):
    command = [sys.executable, "-m", "perdure_cli", "tour", *options]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_tour_names_the_role_behind_each_event():
    output = tour()
    task = [
        ("WorkflowTaskScheduled", "History"),
        ("WorkflowTaskStarted", "Matching"),
        ("WorkflowTaskCompleted", "Worker"),
    ]
    assert re.findall(r"(?m)^ +\d+  (\w+) +(\w+)", output) == [
        ("WorkflowExecutionStarted", "Frontend"),
        *task,
        ("ActivityTaskScheduled", "Worker"),
        ("ActivityTaskStarted", "Matching"),
        ("ActivityTaskCompleted", "Worker"),
        *task,
        ("WorkflowExecutionCompleted", "Worker"),
    ]
    assert output.endswith('Result: "Hello, Ada"\n')
    assert "->" not in output


def test_the_wire_shows_a_task_passing_from_role_to_role():
    found = re.findall(r"(?m)^(\w+ -> \w+: \w+)\n    (.*)", tour("--wire"))
    payloads = {call: json.loads(payload) for call, payload in found}
    assert payloads["Frontend -> History: StartWorkflowExecution"]["workflowId"] == "hello-ada"
    calls = iter(call for call, _ in found)
    for expected in (
        "Client -> Frontend: StartWorkflowExecution",
        "Frontend -> History: StartWorkflowExecution",
        "History -> Matching: OfferTasks",
        "Matching -> History: StartWorkflowTask",
        "Worker -> Frontend: Advance",
        "Matching -> History: StartActivityTask",
        "Frontend -> History: RespondActivityTaskCompleted",
    ):
        assert expected in calls

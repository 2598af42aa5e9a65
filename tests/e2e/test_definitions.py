"""WorkflowDefinition as a resource. What its steps do is in test_steps.py."""

import json

import grpc
import pytest

from perdure_operator.reconcilers.start_request import json_payloads
from tests.e2e.stack import DEFINITION, EXECUTION, QUEUE, condition

pytestmark = pytest.mark.usefixtures("worker")

WAIT = {"name": "wait", "waitForSignal": {"name": "message"}}


def answering(output, *steps, **spec):
    echo = {"name": "echo", "activity": {"name": "echo", "input": output}}
    return {"taskQueue": QUEUE, "steps": [*steps, echo], "output": "${steps.echo.output}", **spec}


def running(name, **reference):
    return {"definitionRef": {"name": name, **reference}}


def test_an_execution_waits_for_its_definition_and_version(namespace):
    namespace.create(EXECUTION, "any", running("greeting"))
    namespace.create(EXECUTION, "second", running("greeting", version="2"))
    namespace.wait_for("any", "Ready", "WaitingForDefinition", status="False")
    namespace.create(DEFINITION, "greeting", answering("one", version="1"))
    assert namespace.wait_for("any", "Complete")["status"]["result"] == "one"
    namespace.wait(EXECUTION, "second", lambda it: "at version 1, not 2" in condition(it, "Ready").get("message", ""))

    namespace.patch(DEFINITION, "greeting", spec=answering("two", version="2"))
    status = namespace.wait_for("second", "Complete")["status"]
    assert status["result"] == "two"
    assert status["definition"] == {"name": "greeting", "version": "2", "generation": 2}


def test_a_run_keeps_the_definitions_that_it_started_with(stack, namespace):
    child = {"name": "child", "workflow": {"definitionRef": {"name": "child"}}}
    namespace.create(DEFINITION, "parent", answering(["old", "${steps.child.output}"], WAIT, child))
    namespace.wait_for("parent", "Ready", "WaitingForDefinition", kind=DEFINITION, status="False")
    namespace.create(DEFINITION, "child", answering("old child"))
    namespace.wait_for("parent", "Ready", kind=DEFINITION)
    namespace.create(EXECUTION, "keeping", running("parent"))
    namespace.wait_for("keeping", "Running", "WaitingForSignal")
    waiting = namespace.wait(EXECUTION, "keeping", lambda it: it["status"].get("progress") == "0/3")
    assert [step["state"] for step in waiting["status"]["steps"]] == ["Running", "Pending", "Pending"]

    namespace.patch(DEFINITION, "child", spec=answering("new child"))
    namespace.delete(DEFINITION, "parent")
    namespace.wait_until_gone(DEFINITION, "parent")
    stack.signal(namespace, "keeping", None)
    status = namespace.wait_for("keeping", "Complete")["status"]
    assert (status["result"], status["progress"]) == (["old", "old child"], "3/3")


def test_a_fault_is_reported_with_its_path_and_holds_executions(namespace):
    namespace.create(DEFINITION, "faulty", answering("${steps.absent.output}"))
    invalid = namespace.wait_for("faulty", "Ready", "InvalidSpec", kind=DEFINITION, status="False")
    assert condition(invalid, "Ready")["message"].startswith("spec.steps[0].activity.input: ")
    namespace.create(EXECUTION, "held", running("faulty"))
    assert "runId" not in namespace.wait_for("held", "Stalled", "InvalidDefinition")["status"]
    namespace.patch(DEFINITION, "faulty", spec=answering("mended"))
    assert namespace.wait_for("held", "Complete")["status"]["result"] == "mended"


def test_an_inline_definition_and_its_input_are_checked(namespace):
    definition = answering("${input * 2}", inputSchema={"type": "integer", "default": 4})
    namespace.create(EXECUTION, "inline", {"definition": definition})
    namespace.create(EXECUTION, "mistyped", {"definition": definition, "input": "four"})
    namespace.create(EXECUTION, "misspelt", {"definition": definition | {"outptu": 1}})
    misspelt = condition(namespace.wait_for("misspelt", "Failed", "InvalidSpec"), "Ready")
    assert misspelt["message"] == "spec.definition.outptu: unknown field; did you mean output?"
    assert namespace.wait_for("inline", "Complete")["status"]["result"] == 8
    refused = namespace.wait_for("mistyped", "Failed", "InvalidSpec")
    assert "'four' is not of type 'integer'" in condition(refused, "Failed")["message"]
    assert "runId" not in refused["status"]


def test_a_client_starts_a_definition_by_name(stack, namespace):
    def start(workflow_id, value):
        fields = {"workflow_type": {"name": "double"}, "task_queue": {"name": QUEUE}, "input": json_payloads([value])}
        stack.call("StartWorkflowExecution", namespace, workflow_id=workflow_id, request_id=workflow_id, **fields)

    namespace.create(DEFINITION, "double", answering("${input * 2}", inputSchema={"type": "integer"}))
    namespace.wait_for("double", "Ready", kind=DEFINITION)
    start("by-name", 21)
    close = {"wait_new_event": True, "history_event_filter_type": "HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT"}
    [event] = stack.call(
        "GetWorkflowExecutionHistory", namespace, execution={"workflow_id": "by-name"}, **close
    ).history.events
    assert json.loads(event.workflow_execution_completed_event_attributes.result.payloads[0].data) == 42
    with pytest.raises(grpc.RpcError, match="does not suit the definition double"):
        start("refused", "text")

    namespace.delete(DEFINITION, "double")
    namespace.wait_until_gone(DEFINITION, "double")
    start("now-a-plain-type", "text")

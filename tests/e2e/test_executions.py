"""A WorkflowExecution from `kubectl apply` to its outcome."""

import json

import pytest
from temporalio.api.enums.v1 import WorkflowExecutionStatus

from tests.e2e.stack import EXECUTION, ROOT, condition, run_of
from tests.support.processes import wait_until

pytestmark = pytest.mark.usefixtures("worker")


def test_kubectl_apply_runs_a_workflow(stack, namespace):
    hello = ROOT / "examples/hello"
    with stack.worker(namespace, hello / "workflows.py", "greetings"):
        namespace.kubectl("apply", "-f", hello / "execution.yaml")
        namespace.kubectl("wait", "--for=condition=Complete", "--timeout=90s", "workflowexecution/hello-ada")
    done = namespace.get(EXECUTION, "hello-ada")
    assert done["status"]["result"] == "Hello, Ada"
    assert done["status"]["runId"] == stack.describe(namespace, "hello-ada").execution.run_id
    assert done["status"]["startTime"] <= done["status"]["completionTime"]
    conditions = {each["type"]: each["status"] for each in done["status"]["conditions"]}
    assert conditions == {"Running": "False", "Complete": "True", "Ready": "True"}
    header, row = namespace.kubectl("get", "wfx", "hello-ada").splitlines()
    assert header.split() == ["NAME", "WORKFLOW", "STATUS", "REASON", "STEPS", "AGE"]
    assert row.split()[:4] == ["hello-ada", "hello", "Complete", "Completed"]


def test_a_failure_shows_its_message_and_traceback(namespace):
    namespace.create(EXECUTION, "declined", run_of("declined"))
    failed = namespace.wait_for("declined", "Failed", "WorkflowFailed")
    failure = failed["status"]["failure"]
    assert "The card was declined for 12" in failure["message"]
    assert failure["type"] == "ValueError"
    assert "workflows.py" in failure["stackTrace"]
    assert "in charge" in failure["stackTrace"]
    assert condition(failed, "Stalled")["status"] == "True"
    assert not condition(failed, "Complete")
    assert "The card was declined" in namespace.wait_for_event("declined", "WorkflowFailed").message


def test_with_no_worker_it_names_the_queue_and_runs_when_one_comes(stack, namespace):
    namespace.create(EXECUTION, "early", run_of("mirror", taskQueue="night-shift", input=1))
    waiting = namespace.wait_for("early", "Running", "WaitingForWorker")
    assert '"night-shift"' in condition(waiting, "Running")["message"]
    assert not condition(waiting, "Stalled")
    with stack.worker(namespace, task_queue="night-shift"):
        assert namespace.wait_for("early", "Complete")["status"]["result"] == [1]


def test_running_says_what_it_waits_for(namespace):
    waits = {"sleeper": "WaitingForTimer", "collect": "WaitingForSignal", "retrying": "RetryingActivity"}
    for name in waits:
        namespace.create(EXECUTION, name, run_of(name, args=[1] if name == "collect" else []))
    seen = {name: namespace.wait_for(name, "Running", reason) for name, reason in waits.items()}
    assert "The supplier is down" in condition(seen["retrying"], "Running")["message"]


def test_an_unknown_workflow_type_stalls(namespace):
    namespace.create(EXECUTION, "typo", run_of("mirorr"))
    stalled = namespace.wait_for("typo", "Stalled", "WorkflowTaskFailed")
    assert "mirorr" in condition(stalled, "Stalled")["message"]
    assert condition(stalled, "Running")["status"] == "True"
    namespace.wait_for_event("typo", "WorkflowTaskFailed")


def test_arguments_and_results_pass_unchanged(namespace):
    values = [None, False, 0, "", "${not.evaluated} <é>", {"a": None, "b": [1.5, {}]}, 2**62]
    namespace.create(EXECUTION, "values", run_of("mirror", args=values))
    namespace.create(EXECUTION, "falsy", run_of("mirror", input=False))
    assert namespace.wait_for("values", "Complete")["status"]["result"] == values
    assert namespace.wait_for("falsy", "Complete")["status"]["result"] == [False]


def test_a_large_result_is_left_out_with_a_note(namespace):
    namespace.create(EXECUTION, "large", run_of("repeat", args=["x", 1_000_000]))
    status = namespace.wait_for("large", "Complete")["status"]
    assert "result" not in status
    assert "perdure result" in status["resultNote"]
    assert len(json.dumps(status)) < 16 << 10


def test_timeouts_and_retries(namespace):
    namespace.create(EXECUTION, "slow", run_of("sleeper", executionTimeout="1s"))
    retry = {"maxAttempts": 3, "initialInterval": "100ms"}
    namespace.create(EXECUTION, "lucky", run_of("third_time_lucky", retry=retry))
    namespace.wait_for("slow", "Failed", "TimedOut")
    assert namespace.wait_for("lucky", "Complete")["status"]["result"] == 3


def test_status_follows_continue_as_new(stack, namespace):
    namespace.create(EXECUTION, "relay", run_of("relay", args=[[], 2]))
    first = namespace.wait_for("relay", "Running")["status"]
    stack.signal(namespace, "relay", "one")
    namespace.wait(EXECUTION, "relay", lambda relay: relay["status"]["runId"] != first["runId"])
    stack.signal(namespace, "relay", "two")
    last = namespace.wait_for("relay", "Complete")["status"]
    assert (last["result"], last["startTime"]) == (["one", "two"], first["startTime"])


def test_suspend_holds_a_start_and_a_run(stack, namespace):
    namespace.create(EXECUTION, "held", run_of("collect", input=1, suspend=True))
    assert "runId" not in namespace.wait_for("held", "Running", "Suspended", status="False")["status"]
    namespace.patch(EXECUTION, "held", spec={"suspend": False})
    namespace.wait_for("held", "Running", "WaitingForSignal")
    namespace.patch(EXECUTION, "held", spec={"suspend": True})
    namespace.wait_for("held", "Running", "Suspended")
    stack.signal(namespace, "held", "kept")
    assert stack.describe(namespace, "held").status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_PAUSED
    namespace.patch(EXECUTION, "held", spec={"suspend": None})
    assert namespace.wait_for("held", "Complete")["status"]["result"] == ["kept"]


def test_cancel_and_terminate_are_told_apart(stack, namespace):
    for name in ("canceled", "terminated"):
        namespace.create(EXECUTION, name, run_of("sleeper"))
        namespace.wait_for(name, "Running")
    namespace.patch(EXECUTION, "canceled", spec={"cancel": True, "suspend": True})
    stack.call(
        "TerminateWorkflowExecution", namespace, workflow_execution={"workflow_id": "terminated"}, reason="stuck"
    )
    namespace.wait_for("canceled", "Failed", "Canceled")
    assert "stuck" in condition(namespace.wait_for("terminated", "Failed", "Terminated"), "Failed")["message"]


def test_labels_are_searchable(stack, namespace):
    for team in ("red", "blue"):
        namespace.create(EXECUTION, team, run_of("mirror"), labels={"example.com/team": team})
        namespace.wait_for(team, "Complete")
    query = "PerdureLabels = 'example.com/team=red'"
    found = wait_until(lambda: stack.call("ListWorkflowExecutions", namespace, query=query).executions)
    assert [each.execution.workflow_id for each in found] == ["red"]

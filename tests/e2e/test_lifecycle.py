"""Deletion, expiry and applying again: nothing runs twice by accident, and nothing is left running."""

import pytest
from temporalio.api.enums.v1 import WorkflowExecutionStatus

from tests.e2e.stack import DEFINITION, EXECUTION, SCHEDULE, Namespace, condition, run_of

pytestmark = pytest.mark.usefixtures("worker")


def engine_status(stack, namespace, workflow_id):
    return WorkflowExecutionStatus.Name(stack.describe(namespace, workflow_id).status).rpartition("_")[2]


def complete(namespace, name, spec):
    namespace.create(EXECUTION, name, spec)
    return namespace.wait_for(name, "Complete")["status"]


def delete(namespace, name):
    namespace.delete(EXECUTION, name)
    namespace.wait_until_gone(EXECUTION, name)


def test_deletion_cancels_and_waits_for_the_clean_up(stack, namespace, tmp_path):
    ledger = tmp_path / "ledger"
    namespace.create(EXECUTION, "careful", run_of("careful", input=str(ledger)))
    namespace.wait_for("careful", "Running", "WaitingForTimer")
    namespace.delete(EXECUTION, "careful")
    assert "deletionPolicy" in condition(namespace.wait_for("careful", "Running", "Deleting"), "Running")["message"]
    stack.signal(namespace, "careful", "go on")
    namespace.wait_until_gone(EXECUTION, "careful")
    assert ledger.read_text() == "cleaned up\n"
    assert engine_status(stack, namespace, "careful") == "CANCELED"


def test_a_deletion_that_waits_can_be_forced(stack, namespace):
    namespace.create(EXECUTION, "forced", run_of("careful", input="unused"))
    namespace.wait_for("forced", "Running", "WaitingForTimer")
    namespace.delete(EXECUTION, "forced")
    namespace.wait_for("forced", "Running", "Deleting")
    namespace.patch(EXECUTION, "forced", spec={"deletionPolicy": "Terminate"})
    namespace.wait_until_gone(EXECUTION, "forced")
    assert engine_status(stack, namespace, "forced") == "TERMINATED"


@pytest.mark.parametrize(
    ("name", "spec", "left"),
    [("orphan", {"deletionPolicy": "Orphan"}, "RUNNING"), ("untouched", {"taskQueue": "nobody"}, "TERMINATED")],
)
def test_deletions_that_need_no_worker(stack, namespace, name, spec, left):
    namespace.create(EXECUTION, name, run_of("sleeper", **spec))
    namespace.wait_for(name, "Running")
    delete(namespace, name)
    assert engine_status(stack, namespace, name) == left


def test_deleting_a_namespace_terminates_its_runs_and_spares_other_finalizers(cluster, stack):
    doomed = Namespace(cluster)
    with stack.worker(doomed):
        doomed.create(EXECUTION, "live", run_of("careful", input="unused"), finalizers=["example.com/other"])
        doomed.wait_for("live", "Running", "WaitingForTimer")
    doomed.create(EXECUTION, "unstarted", {"definitionRef": {"name": "absent"}})
    doomed.create(EXECUTION, "untaken", run_of("sleeper"))
    doomed.create(DEFINITION, "nap", {"steps": [{"name": "a", "sleep": "1s"}]})
    doomed.create(SCHEDULE, "yearly", {"cron": "@yearly", "template": {"spec": run_of("sleeper")}})
    doomed.wait_for("untaken", "Running")
    doomed.wait_for("yearly", "Ready", kind=SCHEDULE)

    doomed.core.delete_namespace(doomed.name)
    doomed.wait(EXECUTION, "live", lambda live: live["metadata"]["finalizers"] == ["example.com/other"], timeout=120)
    assert [engine_status(stack, doomed, name) for name in ("live", "untaken")] == ["TERMINATED"] * 2
    doomed.patch(EXECUTION, "live", metadata={"finalizers": None})
    doomed.kubectl("wait", "--for=delete", "--timeout=120s", f"namespace/{doomed.name}")


def test_what_expired_shows_its_outcome_when_applied_again(stack, namespace):
    spec = run_of("run_id", ttlSecondsAfterFinished=0)
    namespace.create(EXECUTION, "expiring", spec)
    namespace.wait_until_gone(EXECUTION, "expiring")
    first_run = stack.describe(namespace, "expiring").execution.run_id

    again = complete(namespace, "expiring", spec)
    assert (again["restored"], again["result"]) == (True, first_run)
    # One that finishes later has come and gone, so the first has had its chance to expire again.
    namespace.create(EXECUTION, "later", spec)
    namespace.wait_until_gone(EXECUTION, "later")
    assert "deletionTimestamp" not in namespace.get(EXECUTION, "expiring")["metadata"]
    assert stack.describe(namespace, "expiring").execution.run_id == first_run

    delete(namespace, "expiring")
    assert complete(namespace, "expiring", run_of("run_id"))["result"] != first_run
    assert complete(namespace, "later", run_of("mirror", input="another spec"))["result"] == ["another spec"]


def test_a_time_to_live_can_be_set_after_the_end(namespace):
    complete(namespace, "kept", run_of("run_id"))
    namespace.wait(EXECUTION, "kept", lambda kept: not kept["metadata"].get("finalizers"))
    namespace.patch(EXECUTION, "kept", spec={"ttlSecondsAfterFinished": 3600})
    namespace.wait_for("kept", "Complete")
    namespace.patch(EXECUTION, "kept", spec={"ttlSecondsAfterFinished": 1})
    namespace.wait_until_gone(EXECUTION, "kept")


def test_deleting_and_applying_again_is_a_new_run(namespace):
    first = complete(namespace, "again", run_of("run_id"))
    delete(namespace, "again")
    assert complete(namespace, "again", run_of("run_id"))["result"] != first["result"]


def test_reject_duplicate_runs_once_until_it_is_purged(stack, namespace):
    spec = run_of("run_id", idReusePolicy="RejectDuplicate")
    first = complete(namespace, "once", spec)
    delete(namespace, "once")
    assert complete(namespace, "once", spec)["result"] == first["result"]
    delete(namespace, "once")
    namespace.create(EXECUTION, "renamed", run_of("run_id", workflowId="once"))
    namespace.wait_for("renamed", "Failed", "WorkflowIdUsed")

    stack.call("DeleteWorkflowExecution", namespace, workflow_execution={"workflow_id": "once"})
    assert complete(namespace, "once", spec)["result"] != first["result"]


def test_two_claims_on_one_id(stack, namespace):
    spec = run_of("collect", input=1, workflowId="contested")
    namespace.create(EXECUTION, "winner", spec)
    namespace.wait_for("winner", "Running")
    namespace.create(EXECUTION, "loser", spec)
    namespace.create(EXECUTION, "onlooker", spec | {"idConflictPolicy": "UseExisting", "cancel": False})
    lost = namespace.wait_for("loser", "Failed", "WorkflowIdInUse")
    assert "WorkflowExecution winner" in condition(lost, "Failed")["message"]
    namespace.wait_for("onlooker", "Running")
    delete(namespace, "loser")
    delete(namespace, "onlooker")
    stack.signal(namespace, "contested", "still here")
    assert namespace.wait_for("winner", "Complete")["status"]["result"] == ["still here"]


def test_terminate_existing_replaces_the_open_run(namespace):
    namespace.create(EXECUTION, "old", run_of("sleeper", workflowId="singleton"))
    namespace.wait_for("old", "Running")
    complete(namespace, "new", run_of("run_id", workflowId="singleton", idConflictPolicy="TerminateExisting"))
    namespace.wait_for("old", "Failed", "Terminated")

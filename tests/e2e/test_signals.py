"""WorkflowSignal."""

import pytest

from tests.e2e.stack import EXECUTION, SIGNAL, run_of

pytestmark = pytest.mark.usefixtures("worker")


def send(namespace, name, target, value, by="executionRef", **spec):
    address = {by: {"name": target} if by == "executionRef" else target}
    namespace.create(SIGNAL, name, {**address, "signalName": "message", "input": value, **spec})


def test_signals_arrive_once_and_in_the_order_of_their_creation(namespace):
    # The names sort the other way. Half are sent before the target exists, and it continues as new between them.
    for index in range(12):
        if index == 6:
            namespace.wait_for("ordered-94", "Delivered", "WaitingForTarget", kind=SIGNAL, status="False")
            namespace.create(EXECUTION, "ordered", run_of("relay", args=[[], 12]))
        send(namespace, f"ordered-{99 - index}", "ordered", index)
    assert namespace.wait_for("ordered", "Complete")["status"]["result"] == list(range(12))
    last = namespace.wait_for("ordered-88", "Delivered", kind=SIGNAL)["status"]
    assert (last["phase"], last["workflowId"]) == ("Delivered", "ordered")


def test_signals_that_share_a_key_arrive_as_one(namespace):
    namespace.create(EXECUTION, "keyed", run_of("collect", input=2, workflowId="order/7"))
    for name, key in (("first", "click"), ("repeat", "click"), ("other", "another")):
        send(namespace, name, "order/7", name, by="workflowId", deduplicationKey=key)
    assert namespace.wait_for("keyed", "Complete")["status"]["result"] == ["first", "other"]


def test_an_old_signal_never_reaches_a_later_run(namespace):
    send(namespace, "old", "late", "old", waitForTarget="1s")
    namespace.wait_for("old", "Delivered", "Expired", kind=SIGNAL, status="False")
    namespace.wait_for_event("old", "Expired")
    namespace.create(EXECUTION, "late", run_of("collect", input=1))
    send(namespace, "new", "late", "new")
    assert namespace.wait_for("late", "Complete")["status"]["result"] == ["new"]

    for by in ("executionRef", "workflowId"):
        send(namespace, by.lower(), "late", "too late", by=by)
        namespace.wait_for(by.lower(), "Delivered", "TargetFinished", kind=SIGNAL, status="False")

"""The YAML examples, first applied with kubectl as their comments say. Only the image and the clock are changed."""

from datetime import datetime, timedelta

import pytest

from tests.e2e.stack import EXECUTION, ROOT, SCHEDULE, SIGNAL
from tests.e2e.step_support import echo_server, worker_kubeconfig

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def rights(stack, namespace):
    return {"KUBECONFIG": worker_kubeconfig(namespace, stack.directory / "examples-kubeconfig", ["etl"])}


def with_image(cluster, path):
    return (EXAMPLES / path).read_text().replace("python:3.12-slim", cluster.image)


def test_nightly_etl(node, cluster, stack, namespace, rights):
    with echo_server() as (url, requests), stack.worker(namespace, None, "etl", rights):
        urls = {"warehouse": f"{url}/warehouse", "chat": f"{url}/chat"}
        namespace.core.create_namespaced_secret(namespace.name, {"metadata": {"name": "etl"}, "stringData": urls})
        namespace.kubectl("apply", "-f", "-", input=with_image(cluster, "nightly-etl/etl.yaml"))
        namespace.patch(SCHEDULE, "nightly-etl", spec={"cron": None, "every": "2s"})
        scheduled = namespace.wait_for_list(EXECUTION, bool, label_selector="perdure.io/schedule=nightly-etl")[0]
        namespace.patch(SCHEDULE, "nightly-etl", spec={"suspend": True})
        status = namespace.wait_for(scheduled["metadata"]["name"], "Complete", timeout=120)["status"]
        assert [region["revenue"] for region in status["result"]] == [200, 300, 300]
        due = datetime.fromisoformat(status["workflowId"][-20:])
        path = f"/warehouse/sales/{(due - timedelta(days=1)).date()}"
        assert requests == [{"method": "PUT", "path": path, "token": None, "body": {"orders": 6, "revenue": 800}}]

        spec = {"definitionRef": {"name": "nightly-etl"}, "input": {"regions": ["atlantis"]}}
        namespace.create(EXECUTION, "bad-night", spec)
        namespace.wait_for("bad-night", "Failed", timeout=120)
        [notice] = requests[1:]
        assert notice["path"] == "/chat"
        assert notice["body"]["text"].startswith("bad-night failed: item 0: The Job extract-")
        assert "KeyError: 'atlantis'" in notice["body"]["text"]


def test_order_approved_and_then_one_rejected(stack, namespace):
    folder = EXAMPLES / "order-approval"

    def decide(decision, outcome):
        namespace.wait(EXECUTION, "order-1042", lambda found: "the signal decision" in str(found["status"]))
        namespace.create_from((folder / f"{decision}.yaml").read_text(), SIGNAL)
        status = namespace.wait_for("order-1042", outcome)["status"]
        namespace.delete(SIGNAL, f"{decision}-order-1042")
        namespace.delete(EXECUTION, "order-1042")
        namespace.wait_until_gone(EXECUTION, "order-1042")
        return status

    with stack.worker(namespace, folder / "activities.py", "orders"):
        namespace.kubectl("apply", "-f", folder / "order.yaml")
        assert decide("approve", "Complete")["result"] == {"parcels": ["parcel-desk", "parcel-chair"]}
        namespace.create_from((folder / "order.yaml").read_text(), EXECUTION)
        rejected = decide("reject", "Failed")
    assert rejected["failure"]["message"] == "Step rejected failed: The order was rejected by finance"
    assert [step["state"] for step in rejected["steps"]] == ["Compensated", "Succeeded", "Failed", "Pending"]


def test_a_migration_runs_once_however_often_it_is_applied(node, cluster, stack, namespace, rights):
    name, text = "migration-0001-plans", with_image(cluster, "database-migration/migration.yaml")
    # For a cluster that provisions no volumes itself.
    volume = {
        "capacity": {"storage": "100Mi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": f"/var/lib/{namespace.name}", "type": "DirectoryOrCreate"},
        "claimRef": {"namespace": namespace.name, "name": "shop-database"},
    }
    namespace.core.create_persistent_volume({"metadata": {"name": namespace.name}, "spec": volume})

    def apply():
        namespace.kubectl("apply", "-f", "-", input=text)
        return outcome()

    def create_again():
        namespace.wait_until_gone(EXECUTION, name)
        namespace.create_from(text, EXECUTION)
        return outcome()

    def outcome():
        status = namespace.wait_for(name, "Complete", timeout=120)["status"]
        return status["runId"], status["result"]

    with stack.worker(namespace, None, "migrations", rights):
        first = apply()
        assert first[1] == {"rowsChanged": 2}
        assert apply() == first
        namespace.patch(EXECUTION, name, spec={"ttlSecondsAfterFinished": 0})
        assert create_again() == first
        namespace.delete(EXECUTION, name)
        assert create_again() == first

        touch_all = {"definitionRef": {"name": "migrate"}, "input": {"sql": "UPDATE plans SET cents = cents"}}
        namespace.create(EXECUTION, "count-rows", touch_all)
        assert namespace.wait_for("count-rows", "Complete", timeout=120)["status"]["result"] == {"rowsChanged": 2}

import asyncio
import json
import subprocess

from tests.workload.processes import PERDURE

POLICIES = """
apiVersion: perdure.io/v1alpha1
kind: WorkflowPolicy
metadata: {name: house-rules}
spec:
  retention: {timedOut: 1h}
---
apiVersion: perdure.io/v1alpha1
kind: WorkflowAccessPolicy
metadata: {name: door, namespace: default}
spec:
  rules: [{namespaces: [shop], names: ["*"]}]
"""
EXECUTION = """
---
apiVersion: perdure.io/v1alpha1
kind: WorkflowExecution
metadata: {name: stray}
spec: {workflowType: any, taskQueue: any}
"""


async def test_policies_are_applied_listed_and_removed_with_no_cluster(harness, client):
    def run(*args, input=None):
        command = [*PERDURE, *args, "--address", harness.server.address, "--namespace", "new"]
        return asyncio.to_thread(subprocess.run, command, input=input, capture_output=True, text=True)

    refused = await run("apply", "-", input=POLICIES + EXECUTION)
    assert refused.returncode and "WorkflowExecution/stray is not a named policy" in refused.stderr
    assert not await harness.keys("/policies/")

    assert (await run("apply", "-", input=POLICIES)).returncode == 0
    listed = json.loads((await run("policies")).stdout)
    assert listed == [{"namespace": "new", "name": "WorkflowPolicy/house-rules", "retention": {"timedOut": "3600s"}}]
    assert await harness.keys("/policies/default/", "door")

    assert (await run("apply", "--delete", "-", input=POLICIES)).returncode == 0
    assert not await harness.keys("/policies/")

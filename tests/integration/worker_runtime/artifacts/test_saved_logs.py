"""Who can read a Job's log once its pod has gone. The e2e tests read the logs of real pods."""

import contextlib

from temporalio.api.common.v1 import WorkflowExecution

import perdure
from perdure.artifacts.run_storage import RunStorage
from perdure.definitions.containers import pods
from perdure.definitions.containers.job_logs import JobLogs
from perdure.definitions.masking import SecretMasker
from perdure.testing import Environment
from tests.integration.worker_runtime.definitions.conftest import reset

POD = {"metadata": {"name": "pod"}, "status": {"containerStatuses": [{"name": "main", "state": {"terminated": {}}}]}}


@perdure.workflow
async def nothing():
    pass


class Kubelet:
    """It has a pod's log, and no Job."""

    @contextlib.asynccontextmanager
    async def connect(self):
        yield self

    @contextlib.asynccontextmanager
    async def stream(self, *path, **query):
        async def chunks():
            yield b"2030-01-01T00:00:00.1Z Built\n"

        yield chunks()

    async def get(self, resource, name):
        return None


async def test_a_saved_log_is_read_after_a_reset_and_by_no_other_workflow(tmp_path):
    async with Environment() as env:
        await env.serve(nothing, task_queue="q")
        first, other = [await env.client.start(nothing, id=id, task_queue="q") for id in ("build", "other")]
        await first.result()
        second = await reset(env.client, first, 4)
        storage = RunStorage(env.client, str(tmp_path))
        logs = JobLogs(Kubelet(), storage)

        async def read(run, job):
            execution = WorkflowExecution(workflow_id=run.id, run_id=run.run_id)
            return (await logs.answer(execution, {"job": job}))["text"]

        for name, run in {"first": first, "second": second}.items():
            annotations = {pods.WORKFLOW_ANNOTATION: run.id, pods.RUN_ANNOTATION: run.run_id}
            template = {"spec": {"containers": [{"name": "main"}]}}
            job = {"metadata": {"name": name, "annotations": annotations}, "spec": {"template": template}}
            await logs.save(Kubelet(), job, [POD], SecretMasker())
        await second.result()
        third = await reset(env.client, second, 4)
        await storage.delete_expired()
        assert [await read(third, job) for job in ("first", "second")] == ["Built\n"] * 2
        assert await read(other, "first") == ""

"""Has one worker follow many Jobs on a real API server: `python -m benchmarks.many_jobs`.

There is no kubelet and no controller. This program ends each Job, by writing its status. Only the last few are given a
pod and succeed, since an API server on an old etcd reads all the pods to find those of one Job.
"""

import asyncio
import contextlib
import re
import tempfile
import time
from pathlib import Path

import click
import uvloop

import perdure
from benchmarks.compare.load import cpu_seconds
from benchmarks.containers import peak_megabytes
from perdure.definitions.containers.pods import JOB_NAME_LABEL
from perdure.definitions.kube import NamespacedKubeClient
from perdure_model.definition import DefinitionSpec, prepare_start
from perdure_protocol import calls
from perdure_protocol.util.kube_http import KubeHttpClient, load_configuration
from perdure_server.serve import serve
from perdure_server.settings import Settings
from tests.e2e.cluster.control_plane import ControlPlane
from tests.support.processes import Process
from tests.support.tools import PERDURE

QUEUE = "jobs"
SLOTS = 8
SUCCEEDING = 50
STEP = {
    "name": "each",
    "forEach": {"items": "${lists.range(input)}", "parallelism": 1000},
    "script": {"image": "none", "args": ["${item}"]},
    "continueOnError": True,
}


async def requests_so_far(api):
    """The API server's own count of the requests for Jobs and pods, apart from watches."""
    async with api.stream("/metrics") as chunks:
        metrics = b"".join([chunk async for chunk in chunks]).decode()
    lines = re.findall(r"(?m)^apiserver_request_total\{(.*)\} (\d+)$", metrics)
    return sum(
        int(count) for labels, count in lines if re.search('resource="(jobs|pods)"', labels) and "WATCH" not in labels
    )


async def requests_once_settled(api):
    """Each resumed Job is read once more. A worker that polls never settles, which the idle time then shows."""
    count = await requests_so_far(api)
    for _ in range(30):
        await asyncio.sleep(10)
        earlier, count = count, await requests_so_far(api)
        if count == earlier:
            break
    return count


async def start(client, count):
    spec = DefinitionSpec.model_validate({"taskQueue": QUEUE, "steps": [STEP], "output": "${steps.each.output}"})
    request = calls.START.request(namespace=client.namespace, workflow_id="many", request_id="many")
    request.input.payloads.add(metadata={"encoding": b"json/plain"}, data=b"%d" % count)
    prepare_start(request, "many", spec, {})
    await client.connection.call(calls.START, request)
    return client.handle("many")


async def until_all_run(client, run, count):
    """A wait reports when its pod was created, or that there is none, once it has resumed its Job."""
    while True:
        await asyncio.sleep(5)
        request = calls.DESCRIBE.request(namespace=client.namespace, execution={"workflow_id": run.id})
        pending = (await client.connection.call(calls.DESCRIBE, request)).pending_activities
        reported = (each.heartbeat_details.payloads for each in pending)
        if sum(b"no pod" in payloads[0].data for payloads in reported if payloads) == count:
            return


async def all_jobs(api):
    page = await api.get("jobs", limit="50")
    jobs = page["items"]
    while token := page["metadata"].get("continue"):
        page = await api.get("jobs", limit="50", **{"continue": token})
        jobs += page["items"]
    return sorted(jobs, key=lambda job: int(job["spec"]["template"]["spec"]["containers"][0]["args"][0]))


async def end(api, job, conditions, **fields):
    metadata = job["metadata"]
    conditions = [{"type": kind, "status": "True"} for kind in conditions]
    status = {"conditions": conditions, "startTime": metadata["creationTimestamp"], **fields}
    await api.send("PATCH", "jobs", metadata["name"], "status", body={"status": status})


async def succeed(api, job):
    """The pod gives its argument as its output."""
    name, spec = job["metadata"]["name"], job["spec"]["template"]["spec"]
    await api.send("POST", "pods", body={"metadata": {"name": name, "labels": {JOB_NAME_LABEL: name}}, "spec": spec})
    ended = {"terminated": {"exitCode": 0, "message": spec["containers"][0]["args"][0]}}
    container = {"name": "main", "image": "none", "imageID": "", "ready": False, "restartCount": 0, "state": ended}
    status = {"phase": "Succeeded", "containerStatuses": [container]}
    await api.send("PATCH", "pods", name, "status", body={"status": status})
    await end(api, job, ("SuccessCriteriaMet", "Complete"), completionTime=job["metadata"]["creationTimestamp"])


async def measure(plane, count, idle_seconds):
    api = NamespacedKubeClient(KubeHttpClient(await load_configuration(str(plane.kubeconfig))), "default")
    async with (
        contextlib.AsyncExitStack() as cleanup,
        serve(Settings(listen="127.0.0.1:0")) as server,
        await perdure.Client.connect(server.address) as client,
    ):
        cleanup.push_async_callback(api.close)
        await api.send("POST", "serviceaccounts", body={"metadata": {"name": "default"}})
        at_first = await requests_so_far(api)
        command = [*PERDURE, "worker", "--address", server.address, "--task-queue", QUEUE, f"--activity-slots={SLOTS}"]
        log, env = plane.directory / "worker.log", {"KUBECONFIG": str(plane.kubeconfig)}
        with Process(command, log, env=env) as worker:
            began, run = time.monotonic(), await start(client, count)
            await until_all_run(client, run, count)
            seconds, before = time.monotonic() - began, await requests_once_settled(api)
            print(f"{count} Jobs run on {SLOTS} slots after {seconds:.0f} s. That took {before - at_first} requests.")

            cpu_before = cpu_seconds(worker.pid)
            await asyncio.sleep(idle_seconds)
            cpu, requests = cpu_seconds(worker.pid) - cpu_before, await requests_so_far(api)
            print(f"In the next {idle_seconds} s: {requests - before} requests, and {cpu:.1f} s of the worker's CPU.")
            request = calls.GET_DEMAND.request(namespace=client.namespace, task_queue=QUEUE)
            demand = await client.connection.call(calls.GET_DEMAND, request)
            print(f"Tasks: {demand.queued} queued, {demand.running} running, {demand.watching} watching.")

            jobs, failing = await all_jobs(api), count - min(SUCCEEDING, count // 2)
            assert [job["spec"]["suspend"] for job in jobs] == [False] * count
            began = time.monotonic()
            for job in jobs[:failing]:
                await end(api, job, ("FailureTarget", "Failed"))
            for job in jobs[failing:]:
                await succeed(api, job)
            assert await run.result() == [None] * failing + list(range(failing, count))
            print(f"All had ended, with the right outputs, after {time.monotonic() - began:.0f} s.")
            print(f"The worker's peak memory was {peak_megabytes(worker.pid)} MB.")


@click.command(help=__doc__)
@click.option("--jobs", default=1000, type=click.IntRange(1, 1000), help="How many run at once.")
@click.option("--idle", default=60, help="For how many seconds they run with no change.")
def main(jobs, idle):
    with tempfile.TemporaryDirectory() as directory:
        plane = ControlPlane(Path(directory), "127.0.0.1")
        with contextlib.closing(plane):
            plane.start_api_server()
            print(f"Kubernetes {plane.version()}")
            uvloop.run(measure(plane, jobs, idle))


if __name__ == "__main__":
    main()

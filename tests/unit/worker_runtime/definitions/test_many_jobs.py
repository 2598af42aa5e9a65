"""What following Jobs asks of the API server. A fake counts the requests; the e2e tests run real Jobs."""

import asyncio
import json
from collections import Counter

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from perdure.definitions import kube
from perdure.definitions.containers import pods
from perdure.definitions.containers.job_logs import JobLogs
from perdure.definitions.containers.jobs import Jobs
from perdure.definitions.containers.watch import JobWatch
from tests.support.processes import eventually

CREATED = "2030-01-01T00:00:00Z"
# What Kubernetes 1.34 answers to a watch with no version, if its etcd is too old to report its progress.
BROKEN = {"type": "ERROR", "object": {"code": 500, "message": "RequestWatchProgress is disabled"}}
SPEC = {"containers": [{"name": "main"}]}


class FakeApi:
    """Every Job exists, and runs until it is in `finished`."""

    def __init__(self):
        self.finished = set()
        self.suspended = set()
        self.reads = Counter()
        self.watches = {}
        self.may_watch = True
        self.in_flight = self.most_in_flight = 0

    async def handle(self, request):
        if request.query.get("watch"):
            return await self._watch(request)
        if request.query.get("limit"):
            return web.json_response({"metadata": {"resourceVersion": "1"}})
        name = request.match_info.get("name") or request.query["labelSelector"].partition("=")[2]
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(0.001)
        self.in_flight -= 1
        self.reads[name] += 1
        metadata, done = {"name": name, "uid": name, "creationTimestamp": CREATED}, name in self.finished
        if request.match_info["resource"] == "jobs":
            status = {"conditions": [{"type": "Complete", "status": "True"}] * done}
            spec = {"suspend": name in self.suspended, "template": {"spec": SPEC}}
            return web.json_response({"metadata": metadata, "spec": spec, "status": status})
        state = {"terminated": {"message": json.dumps(name)}} if done else {"running": {}}
        status = {"phase": "Succeeded" if done else "Running", "containerStatuses": [{"name": "main", "state": state}]}
        return web.json_response({"items": [{"metadata": metadata, "spec": SPEC, "status": status}]})

    async def resume(self, request):
        self.suspended.remove(name := request.match_info["name"])
        self.tell("jobs", name)
        return web.json_response({})

    async def _watch(self, request):
        if not self.may_watch:
            return web.Response(status=403, body=b'{"message": "cannot watch"}', content_type="application/json")
        events = self.watches[request.match_info["resource"]] = asyncio.Queue()
        if not request.query["resourceVersion"]:
            events.put_nowait(BROKEN)
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(json.dumps(await events.get()).encode() + b"\n")

    def tell(self, resource, name):
        metadata = {"name": name, "resourceVersion": "1", "labels": {pods.JOB_NAME_LABEL: name}}
        self.watches[resource].put_nowait({"type": "MODIFIED", "object": {"metadata": metadata}})


@pytest.fixture
async def fake(tmp_path, monkeypatch):
    fake, app = FakeApi(), web.Application()
    for path in ("/api/v1/namespaces/a/{resource}", "/apis/batch/v1/namespaces/a/{resource}"):
        app.add_routes([web.get(path, fake.handle), web.get(path + "/{name}", fake.handle)])
    app.add_routes([web.patch("/apis/batch/v1/namespaces/a/jobs/{name}", fake.resume)])
    async with TestServer(app) as server:
        config = {
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "current-context": "a",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        yield fake


@pytest.fixture
async def follow(fake):
    connection = kube.SharedConnection("a")
    watch = JobWatch(connection)
    jobs = Jobs(watch, JobLogs(connection, None))
    async with connection.connect() as api:
        yield lambda name, heartbeat=lambda beat: None: asyncio.create_task(jobs.wait(api, name, name, heartbeat))
    await watch.close()
    await connection.close()


async def test_a_job_is_read_only_when_it_has_changed_and_few_at_a_time(fake, follow):
    waits = {f"job-{index}": follow(f"job-{index}") for index in range(300)}
    await eventually(lambda: fake.reads == dict.fromkeys(waits, 2))
    assert fake.most_in_flight <= kube.MAX_REQUESTS_IN_FLIGHT
    for name, resource in (("job-7", "jobs"), ("job-8", "pods")):
        fake.finished.add(name)
        fake.tell(resource, name)
        assert await waits.pop(name) == name
    assert {fake.reads[name] for name in waits} == {2}

    # The server no longer has the events since the watch's version, so any Job may have changed.
    fake.finished.update(waits)
    fake.watches["jobs"].put_nowait({"type": "ERROR", "object": {"code": 410}})
    assert await asyncio.gather(*waits.values()) == list(waits)


async def test_a_new_job_is_resumed_and_heartbeats_go_on_while_nothing_is_read(fake, follow, monkeypatch):
    monkeypatch.setattr("perdure.definitions.containers.jobs._MIN_HEARTBEAT_SECONDS", 0)
    fake.suspended.add("job")
    beats = []
    waiting = follow("job", beats.append)
    await eventually(lambda: fake.reads["job"] == 3)
    beats.clear()
    await eventually(lambda: len(beats) > 3)
    assert (beats[-1], fake.reads["job"], fake.suspended) == ({"job": "job", "since": CREATED}, 3, set())
    fake.finished.add("job")
    fake.tell("jobs", "job")
    assert await waiting == "job"


async def test_a_watch_that_fails_is_reported_and_opened_again(fake, follow, caplog):
    waiting = follow("job")
    await eventually(lambda: fake.reads["job"] == 2)
    fake.finished.add("job")
    fake.watches["jobs"].put_nowait(BROKEN)
    assert await waiting == "job"
    assert "RequestWatchProgress is disabled" in caplog.text


async def test_a_worker_that_may_not_watch_says_so_until_it_may(fake, follow):
    fake.may_watch = False
    fake.finished.add("job")
    with pytest.raises(kube.KubernetesError, match="cannot watch"):
        await follow("job")
    fake.may_watch = True

    async def succeeds():
        return await asyncio.gather(follow("job"), return_exceptions=True) == ["job"]

    await eventually(succeeds)

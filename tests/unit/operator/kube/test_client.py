"""The operator's requests, against an API server that gives the answers it is told to."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from perdure_model.resources.common import API_VERSION
from perdure_model.resources.kinds import SCHEDULE
from perdure_operator.kube.api import ApiError, Resource, ResourceConflict, ResourceNotFound
from perdure_operator.kube.client import KubeClient
from perdure_operator.kube.cluster_api import ClusterApi
from perdure_operator.kube.lease import LeaderLease
from perdure_protocol.util.units import SECOND
from perdure_server import http
from tests.support.fake_kubernetes import FakeKubernetes
from tests.support.processes import eventually


def refusal(status, reason, **headers):
    return web.json_response({"kind": "Status", "reason": reason, "code": status}, status=status, headers=headers)


@pytest.fixture
async def api(stack, tmp_path):
    """It gives its `answers` in turn, and then succeeds."""
    api = SimpleNamespace(answers=[], requests=[])

    async def answer(request):
        at = asyncio.get_running_loop().time()
        api.requests.append(SimpleNamespace(at=at, token=request.headers["Authorization"], body=await request.text()))
        return api.answers.pop(0) if api.answers else web.json_response({"done": True})

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", answer)
    address = await http.listen(stack, application, "127.0.0.1:0")
    api.kubeconfig = FakeKubernetes.write_kubeconfig(tmp_path / "kubeconfig", address)
    api.connection = await KubeClient.open(api.kubeconfig)
    stack.push_async_callback(api.connection.close)
    return api


async def test_a_throttled_request_is_sent_again_after_the_wait_that_the_server_names(api):
    api.answers = [refusal(429, "TooManyRequests", **{"Retry-After": "1"})]
    assert await api.connection.request("POST", "/things", {"a": 1}) == {"done": True}
    first, second = api.requests
    assert second.at - first.at >= 0.99
    assert second.body == first.body


async def test_endless_throttling_is_an_error(api):
    api.answers = [refusal(429, "TooManyRequests", **{"Retry-After": "0"}) for _ in range(100)]
    with pytest.raises(ApiError, match="gave 429"):
        await api.connection.request("GET", "/things")


async def test_a_request_survives_the_replacement_of_its_token(api):
    api.kubeconfig.write_text(api.kubeconfig.read_text().replace("frontend", "renewed"))
    api.answers = [refusal(401, "Unauthorized")]
    assert await api.connection.request("GET", "/things") == {"done": True}
    assert [each.token for each in api.requests] == ["Bearer frontend", "Bearer renewed"]


@pytest.mark.parametrize(
    ("method", "status", "reason", "raised"),
    [
        ("GET", 404, "NotFound", ResourceNotFound),
        ("PUT", 404, "NotFound", ResourceNotFound),
        ("PUT", 409, "Conflict", ResourceConflict),
        ("POST", 409, "AlreadyExists", ResourceConflict),
        ("POST", 409, "Conflict", ApiError),
        ("POST", 404, "NotFound", ApiError),
        ("PUT", 500, "InternalError", ApiError),
    ],
)
async def test_conflict_and_not_found_are_raised_only_for_the_object_itself(api, method, status, reason, raised):
    api.answers = [refusal(status, reason)]
    with pytest.raises(ApiError) as error:
        await api.connection.request(method, "/things")
    assert error.type is raised


async def test_a_lease_in_a_missing_namespace_is_logged(api, stack, caplog):
    api.answers = [refusal(404, "NotFound") for _ in range(2)]
    stack.callback(asyncio.create_task(LeaderLease(api.connection, "absent", "me").acquire()).cancel)
    await eventually(lambda: "namespaces/absent/leases gave 404" in caplog.text)


async def test_a_resource_gets_one_event_a_minute_for_each_reason(api):
    def schedule(name):
        metadata = {"namespace": "a", "name": name, "uid": name}
        return Resource(SCHEDULE, {"apiVersion": API_VERSION, "metadata": metadata})

    clock = SimpleNamespace()
    cluster = ClusterApi(api.connection, clock)
    for seconds, name, reason, recorded in [
        (0, "one", "RunSkipped", True),
        (30, "one", "StartRefused", True),
        (30, "other", "RunSkipped", True),
        (59, "one", "RunSkipped", False),
        (60, "one", "RunSkipped", True),
        (60, "other", "RunSkipped", False),
    ]:
        api.requests.clear()
        clock.now = lambda seconds=seconds: seconds * SECOND
        await cluster.warn(schedule(name), reason, "Why")
        assert bool(api.requests) == recorded

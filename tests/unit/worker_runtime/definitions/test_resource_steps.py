"""What a resource step makes of unusual manifests and objects. The e2e tests use a real API server."""

import contextlib

import pytest

from perdure import ApplicationError
from perdure.definitions.containers.resources import Resource

READY = {"condition": "Ready", "until": None, "failWhen": None}


class Api:
    """Gives the objects in turn, and an event for each."""

    def __init__(self, *objects):
        self.objects = list(objects)

    async def get(self, collection, name):
        return self.objects.pop(0)

    @contextlib.asynccontextmanager
    async def stream(self, collection, **query):
        async def events():
            while True:
                yield b'{"type": "MODIFIED", "object": {"metadata": {"resourceVersion": "1"}}}\n'

        yield events()


@pytest.mark.parametrize(
    "act",
    [Resource.read, lambda it: it.wait(READY, print), lambda it: it.change("apply", None, "key")],
    ids=["get", "wait", "apply"],
)
async def test_only_a_creation_may_lack_a_name(act):
    # With no name, the request would be for all the Secrets, in a list that is not masked.
    api = Api({"apiVersion": "v1", "kind": "SecretList", "metadata": {}})
    manifest = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "", "generateName": "a"}}
    with pytest.raises(ApplicationError, match=r"needs metadata\.name"):
        await act(Resource(api, "/secrets", manifest))


@pytest.mark.parametrize(("earlier", "latest"), [(1, 2), ("1", "2"), (1, None), (1, "5d8f9c")])
async def test_a_condition_counts_unless_it_is_known_to_be_of_an_earlier_generation(earlier, latest):
    def rollout(observed):
        status = {"observedGeneration": observed, "conditions": [{"type": "Ready", "status": "True"}]}
        return {"apiVersion": "a/v1", "kind": "Rollout", "metadata": {"name": "a", "generation": 2}, "status": status}

    resource = Resource(Api(rollout(earlier), rollout(latest)), "/rollouts", rollout(None))
    assert await resource.wait(READY, print) == rollout(latest)

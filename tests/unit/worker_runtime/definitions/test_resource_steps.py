"""What a resource step makes of unusual manifests and objects. The e2e tests use a real API server."""

import contextlib
import json

import jsonpatch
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

    async def send(self, method, collection, **query):
        return b'{"metadata": {"resourceVersion": "1"}}'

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


class Patched:
    """Has one object, and applies JSON Patches to it."""

    def __init__(self):
        metadata = {"name": "a", "resourceVersion": "1"}
        self.object = {"apiVersion": "v1", "kind": "List", "metadata": metadata, "items": []}

    async def send(self, method, collection, name, body=(), **options):
        self.object = jsonpatch.apply_patch(self.object, list(body))
        return json.dumps(self.object)


@pytest.mark.parametrize(
    ("operation", "others"),
    [
        ({"op": "replace", "path": "/metadata/annotations", "value": {"a": "b"}}, {"a": "b"}),
        ({"op": "add", "path": "/metadata/annotations", "value": None}, {}),
        ({"op": "add", "path": "/metadata/annotations/a", "value": "b"}, {"a": "b"}),
        ({"op": "remove", "path": "/metadata/annotations"}, {}),
        ({"op": "move", "from": "/metadata/annotations", "path": "/old"}, {}),
    ],
)
async def test_a_json_patch_of_the_annotations_is_applied_once(operation, others):
    api = Patched()
    for key in ("first", "second", "second", "first"):
        append = {"op": "add", "path": "/items/-", "value": key}
        found = await Resource(api, "/lists", api.object).change("patch", [append, operation], key)
    del found["metadata"]["annotations"]["perdure.io/changed-by"]
    assert (found["items"], found["metadata"]["annotations"]) == (["first", "second"], others)


@pytest.mark.parametrize("path", ["", "/metadata"])
async def test_a_json_patch_may_not_replace_all_the_metadata(path):
    api = Patched()
    with pytest.raises(ApplicationError, match="Patch their fields"):
        await Resource(api, "/lists", api.object).change("patch", [{"op": "add", "path": path, "value": {}}], "key")

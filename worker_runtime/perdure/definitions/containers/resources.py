"""Reads, changes and waits for any Kubernetes object, for resource steps. Every change is safe to repeat."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable
from typing import Any, Self

from perdure.definitions.containers import secrets
from perdure.definitions.containers.pods import annotation
from perdure.definitions.containers.settings import RESOURCE_SCOPES
from perdure.definitions.containers.watch import changes
from perdure.definitions.kube import KubernetesError, NamespacedKubeClient, Object, unless_gone
from perdure.definitions.masking import MASK
from perdure.failures import ApplicationError
from perdure_model.definition.containers.resource import holds
from perdure_model.definition.expression.meter import ExpressionError
from perdure_model.definition.template import spelling_hint

FAILED = "ResourceFailed"
MAX_SELECTED = 200

# The marks of the latest steps that created the object or gave it a JSON Patch, by which a repeat knows its own work.
_MARKS_ANNOTATION = "perdure.io/changed-by"
_MAX_MARKS = 32
_ANNOTATIONS = "/metadata/annotations"
_API_VERSION = re.compile(r"([a-z0-9][a-z0-9.-]*/)?[a-z0-9]+")
_NAMESPACE = re.compile(r"[a-z0-9][a-z0-9-]*")
_WRITE_OPTIONS: dict[str, Any] = {"fieldManager": "perdure", "fieldValidation": "Strict"}


class Resource:
    """The object that a manifest names."""

    def __init__(self, api: NamespacedKubeClient, collection: str, manifest: Object) -> None:
        self._api = api
        self._collection = collection
        self._manifest = manifest
        self._name: str = manifest["metadata"].get("name") or ""
        self._title = f"The {manifest['kind']} {self._name}"

    @classmethod
    async def locate(cls, api: NamespacedKubeClient, manifest: Object, scope: str) -> Self:
        """`scope` is how far the worker lets steps reach."""
        _check_kind(manifest)
        _check_name(manifest["metadata"])
        return cls(*await _collection_of(api, manifest, scope), manifest)

    def add_owner(self, reference: Object, namespace: str) -> None:
        """`namespace` is the owner's. Kubernetes would at once delete an object of another, as an orphan."""
        if f"/namespaces/{namespace}/" not in self._collection:
            raise _invalid(f"Only an object in the namespace {namespace} can be owned.")
        others = self._manifest["metadata"].get("ownerReferences") or []
        if not isinstance(others, list):
            raise _invalid("The manifest's ownerReferences must be a list.")
        self._manifest["metadata"]["ownerReferences"] = [*others, reference]

    async def read(self) -> Object | None:
        self._require_name()
        found = await self._api.get(self._collection, self._name)
        return _shown(found) if found else None

    async def change(self, action: str, json_patch: list[Object] | None, idempotency_key: str) -> Object | None:
        if action != "create":
            self._require_name()
        await secrets.refuse_unreadable(self._api, [self._manifest, json_patch])
        mark = hashlib.sha256(idempotency_key.encode()).hexdigest()[:12]
        if action == "delete":
            await self._delete()
            return None
        if action == "create":
            return _shown(await self._create(mark))
        if action == "apply":
            return _shown(await self._patch(self._manifest, "apply-patch+yaml", force="true"))
        if json_patch:
            return _shown(await self._patch_once(json_patch, mark))
        return _shown(await self._patch(self._manifest, "merge-patch+json"))

    async def wait(self, wait: Object | None, report: Callable[[str], None]) -> Object | None:
        """With no `wait`, waits until the object has gone. `report` is told why the wait goes on."""
        uid = self._manifest["metadata"].get("uid")
        events = changes(self._api, self._collection, fieldSelector=f"metadata.name={self._name}")
        async with contextlib.aclosing(events):
            while True:
                await anext(events)
                found = await self.read()
                has_gone = uid and (not found or found["metadata"]["uid"] != uid)
                if has_gone and wait:
                    raise _failed(f"{self._title} was deleted while the step waited for it.")
                if has_gone:
                    return None
                if not found or not wait:
                    report(f"{self._title} {'has not gone' if found else 'does not exist'} yet.")
                elif reason := self._why_not_ready(found, wait):
                    report(reason)
                else:
                    return found

    def _require_name(self) -> None:
        """Without one, a request would be for the whole collection."""
        if not self._name:
            raise _invalid("The manifest needs metadata.name. Only create takes generateName.")

    def _why_not_ready(self, found: Object, wait: Object) -> str | None:
        with contextlib.suppress(ExpressionError):
            if wait["failWhen"] and holds(wait["failWhen"], found, wait["revision"]):
                status = json.dumps(found.get("status"))
                raise _failed(f"{self._title} met failWhen, {wait['failWhen']:.200}. Its status: {status:.2000}")
        if wait["condition"] and not _has_condition(found, wait["condition"]):
            return f"{self._title} is not {wait['condition']} yet."
        try:
            if wait["until"] and not holds(wait["until"], found, wait["revision"]):
                return "until is false."
        except ExpressionError as error:
            return f"until cannot be evaluated yet: {error}"
        return None

    async def _create(self, mark: str) -> Object:
        metadata = dict(self._manifest["metadata"])
        # The API server would generate another name for each attempt.
        metadata["name"] = self._name or f"{metadata.pop('generateName')[:51]}{mark}"
        metadata["annotations"] = (metadata.get("annotations") or {}) | {_MARKS_ANNOTATION: mark}
        body = self._manifest | {"metadata": metadata}
        try:
            return dict(json.loads(await self._api.send("POST", self._collection, body=body, **_WRITE_OPTIONS)))
        except KubernetesError as error:
            # A conflict on a ResourceQuota has this status too, and leaves no object.
            if error.status != 409 or not (earlier := await self._api.get(self._collection, metadata["name"])):
                raise
            if mark not in _marks(earlier):
                raise ApplicationError(error.message, type="AlreadyExists", non_retryable=True) from None
            return dict(earlier)

    async def _patch_once(self, operations: list[Object], mark: str) -> Object:
        """A JSON Patch may append to a list, so it is applied together with its mark."""
        if any(each.get("path") in ("", "/metadata") and each.get("op") != "test" for each in operations):
            raise _invalid("jsonPatch cannot replace the whole object, or all its metadata. Patch their fields.")
        found: Object = json.loads(await self._api.send("GET", self._collection, self._name))
        if mark in _marks(found):
            return found
        patch = [
            # If the object has changed since it was read, the version makes this a conflict, which is retried.
            _add("/metadata/resourceVersion", found["metadata"]["resourceVersion"]),
            _add(_ANNOTATIONS, found["metadata"].get("annotations", {})),
        ]
        for operation in operations:
            patch.append(operation)
            if _removes_annotations(operation):
                patch.append(_add(_ANNOTATIONS, {}))
        # The marks come last, since the operations may replace all the annotations.
        marks = ",".join([*_marks(found), mark][-_MAX_MARKS:])
        patch.append(_add(f"{_ANNOTATIONS}/{_MARKS_ANNOTATION.replace('/', '~1')}", marks))
        return await self._patch(patch, "json-patch+json")

    async def _patch(self, body: Any, patch_type: str, **options: Any) -> Object:
        options |= {"content_type": f"application/{patch_type}", **_WRITE_OPTIONS}
        return dict(json.loads(await self._api.send("PATCH", self._collection, self._name, body=body, **options)))

    async def _delete(self) -> None:
        options = {"propagationPolicy": "Background", "preconditions": {"uid": self._manifest["metadata"]["uid"]}}
        try:
            with unless_gone():
                await self._api.send("DELETE", self._collection, self._name, body=options)
        except KubernetesError as error:
            # Another object has the name now.
            if error.status != 409:
                raise


async def select(api: NamespacedKubeClient, manifest: Object, selector: str, scope: str) -> list[Object]:
    """The objects of the manifest's kind and namespace whose labels match."""
    if not selector.strip():
        raise _invalid("The selector is empty, so it would match every object.")
    manifest = {"metadata": {}} | manifest
    _check_kind(manifest)
    api, collection = await _collection_of(api, manifest, scope)
    listed = json.loads(await api.send("GET", collection, labelSelector=selector, limit=MAX_SELECTED + 1))
    if len(listed["items"]) > MAX_SELECTED or listed["metadata"].get("continue"):
        raise _invalid(f"More than {MAX_SELECTED} objects match {selector:.200}.")
    # The items of a built-in kind's list do not say their kind.
    return [_shown(each | {"apiVersion": manifest["apiVersion"], "kind": manifest["kind"]}) for each in listed["items"]]


async def owner_reference(api: NamespacedKubeClient, workflow_id: str) -> Object:
    """A reference to the WorkflowExecution that is named as the workflow is."""
    # The resources' models are slow to import, and most workers never need them.
    from perdure_model.resources.common import API_VERSION
    from perdure_model.resources.kinds import EXECUTION

    found = await api.get(f"/apis/{API_VERSION}/namespaces/{api.namespace}/{EXECUTION.plural}", workflow_id)
    if not found or found["spec"].get("workflowId", workflow_id) != workflow_id:
        raise _invalid(f"owned needs the run to have a WorkflowExecution with the name {workflow_id:.300}.")
    return {"apiVersion": API_VERSION, "kind": EXECUTION.name, "name": workflow_id, "uid": found["metadata"]["uid"]}


async def _collection_of(api: NamespacedKubeClient, manifest: Object, scope: str) -> tuple[NamespacedKubeClient, str]:
    """A client for the manifest's namespace, and the path of its kind's objects there."""
    if scope not in RESOURCE_SCOPES:
        raise _refused("This worker runs no resource steps. Set PERDURE_RESOURCES to namespace or cluster.")
    version, kind = manifest["apiVersion"], manifest["kind"]
    prefix = f"/apis/{version}" if "/" in version else f"/api/{version}"
    listed = (await api.get(prefix) or {}).get("resources", [])
    kinds = {each["kind"]: each for each in listed if "/" not in each["name"]}
    if kind not in kinds:
        raise _invalid(f"The cluster has no kind {kind:.80} in {version}{spelling_hint(kind, kinds)}")
    namespace = (manifest["metadata"].get("namespace") or api.namespace) if kinds[kind]["namespaced"] else None
    if scope != "cluster" and namespace != api.namespace:
        raise _refused(f"PERDURE_RESOURCES keeps this worker's steps in the namespace {api.namespace}.")
    if namespace:
        api, prefix = api.in_namespace(namespace), f"{prefix}/namespaces/{namespace}"
    return api, f"{prefix}/{kinds[kind]['name']}"


def _check_kind(manifest: Object) -> None:
    """These go into the request's path, and expressions may have given them."""
    version, kind, metadata = manifest["apiVersion"], manifest["kind"], manifest["metadata"]
    if not isinstance(version, str) or not _API_VERSION.fullmatch(version) or not isinstance(kind, str):
        raise _invalid(f"{version!r:.80} and {kind!r:.80} are not an apiVersion and a kind.")
    if not isinstance(metadata, dict) or not isinstance(metadata.get("annotations") or {}, dict):
        raise _invalid("The manifest's metadata, and its annotations, must be mappings.")
    namespace = metadata.get("namespace")
    if namespace and not (isinstance(namespace, str) and _NAMESPACE.fullmatch(namespace)):
        raise _invalid(f"{namespace!r:.80} is not the name of a namespace.")


def _check_name(metadata: Object) -> None:
    name = metadata.get("name") or metadata.get("generateName")
    if not isinstance(name, str) or name in (".", "..") or not re.fullmatch(r"[^/%,=\\]+", name):
        raise _invalid(f"{name!r:.80} is not the name of an object.")


def _has_condition(found: Object, kind: str) -> bool:
    """A condition that describes an earlier generation of the object does not count."""
    status, generation = found.get("status") or {}, found["metadata"].get("generation", 0)
    return any(
        each.get("type") == kind
        and each.get("status") == "True"
        and not _is_earlier(each.get("observedGeneration", status.get("observedGeneration")), generation)
        for each in status.get("conditions") or []
    )


def _is_earlier(observed: Any, generation: int) -> bool:
    """A custom resource may give the generation as a string, or give something else in its place."""
    return str(observed).isdecimal() and int(observed) < generation


def _add(path: str, value: Any) -> Object:
    return {"op": "add", "path": path, "value": value}


def _removes_annotations(operation: Object) -> bool:
    match operation:
        case {"op": "remove", "path": path} | {"op": "add" | "replace", "path": path, "value": None}:
            return bool(path == _ANNOTATIONS)
        case {"op": "move", "from": source, "path": path}:
            return bool(source == _ANNOTATIONS != path)
    return False


def _marks(found: Object) -> list[str]:
    return list(filter(None, (annotation(found, _MARKS_ANNOTATION) or "").split(",")))


def _shown(found: Object) -> Object:
    """The object as steps see it, and as the history keeps it."""
    found["metadata"].pop("managedFields", None)
    if (found["apiVersion"], found["kind"]) == ("v1", "Secret"):
        found["data"] = dict.fromkeys(found.get("data", {}), MASK)
        # kubectl copies the whole Secret into an annotation.
        found["metadata"].pop("annotations", None)
    return found


def _invalid(message: str) -> ApplicationError:
    return ApplicationError(message, type="InvalidResource", non_retryable=True)


def _refused(message: str) -> ApplicationError:
    return ApplicationError(message, type="ResourceRefused", non_retryable=True)


def _failed(message: str) -> ApplicationError:
    return ApplicationError(message, type=FAILED, non_retryable=True)

"""Completes a step's pod with its mounts, its artifacts and its result.

Artifacts move in containers of Perdure's image, so the step's own image needs nothing, and no data passes through the
worker. The kubelet orders them: those that fetch are init containers, and if anything is to be collected afterwards,
so is the step's own container.
"""

import copy
import json
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from perdure.artifacts.references import Reference
from perdure.definitions.containers import pods
from perdure.definitions.containers.mounts import Mounts
from perdure.definitions.containers.results import DIRECTORY_RESULT_PROGRAM, RESULT_PROGRAM
from perdure.definitions.containers.settings import StepSettings
from perdure.definitions.kube import Object
from perdure.failures import ApplicationError
from perdure_model.definition.containers.arguments import STDOUT
from perdure_model.definition.containers.artifacts import RESERVED_DIRECTORY, STORAGE_SCHEME, path_problem

MAX_INPUT_ARTIFACTS = 2000

_STDOUT_FILE = f"{RESERVED_DIRECTORY}/result/stdout"
_VOLUMES_DIRECTORY = f"{RESERVED_DIRECTORY}/volumes"
_STORAGE_DIRECTORY = f"{RESERVED_DIRECTORY}/storage"
_HELPER_REQUESTS = {"cpu": "50m", "memory": "128Mi"}
_HELPER_LIMITS = {"cpu": "2", "memory": "1Gi"}
_IDENTITY_FIELDS = ("runAsUser", "runAsGroup", "runAsNonRoot", "seccompProfile", "seLinuxOptions")


class StorageFolder(NamedTuple):
    location: str
    # Set if the storage is a directory, which the pod then mounts from its node.
    directory: Path | None
    # The beginning of the keys of this Job's artifacts.
    prefix: str


class Extras:
    """What a step asks for beside its pod template, checked now that its expressions have values."""

    def __init__(self, extras: Object) -> None:
        self.is_service: bool = extras.get("service", False)
        self.claims: dict[str, str] = extras.get("mounts", {})
        self.result: Object | None = extras.get("result")
        self.outputs: list[Object] = extras.get("outputs", [])
        # An input may lie inside another, which must then be in place first.
        declared = sorted(extras.get("inputs", []), key=lambda each: each["path"].count("/"))
        paths = [each["path"] for each in declared if not each.get("source")]
        paths += [each["path"].removesuffix("/") for each in self.outputs]
        if self.result and self.result["from"] != STDOUT:
            paths.append(self.result["from"].removesuffix("/"))
        for problem in filter(None, map(path_problem, paths)):
            raise _invalid(f"{problem}.")
        self.texts = [each for each in declared if "text" in each]
        self.inputs = [transfer for each in declared if "text" not in each for transfer in _expand(each)]
        if len(self.inputs) > MAX_INPUT_ARTIFACTS:
            raise _invalid(f"A step may take {MAX_INPUT_ARTIFACTS} artifacts, and this one has {len(self.inputs)}.")

    @property
    def uses_storage(self) -> bool:
        return any(map(_is_stored, self.inputs + self.outputs))

    def secrets(self) -> set[str]:
        return {each["secret"] for each in self.inputs + self.outputs if each.get("secret")}

    def writers(self) -> set[str]:
        """The runs that wrote the artifacts that it takes."""
        return {Reference.model_validate(each["from"]).run_id for each in self.inputs if "from" in each}


def assemble(template: Object, extras: Extras, settings: StepSettings, storage: StorageFolder | None) -> Object:
    try:
        return _Assembly(copy.deepcopy(template), extras, settings, storage).template
    except (TypeError, KeyError, AttributeError) as error:
        # Only the API server can say more about what an expression has put in the template.
        message = f"The pod's metadata, volumes, mounts or securityContext are malformed: {error!r}"
        raise ApplicationError(message, type="InvalidTemplate", non_retryable=True) from None


class _Assembly:
    def __init__(self, template: Object, extras: Extras, settings: StepSettings, storage: StorageFolder | None) -> None:
        self.template = template
        self._settings = settings
        self._storage = storage
        self._spec = spec = template["spec"]
        self._main = main = spec["containers"][0]
        self._mounts = mounts = Mounts(template, main)
        for path, claim in extras.claims.items():
            mounts.add_claim(path, claim)
        result = extras.result and extras.result["from"]
        result_file = _STDOUT_FILE if result == STDOUT else result
        given = [each["path"] for each in extras.outputs] + ([result_file] if result_file else [])
        mounts.share([*(each["path"] for each in extras.inputs), *map(_directory_to_share, given)])
        fetchers = self._helpers("fetch", pods.FETCH_CONTAINER, extras.inputs)
        collectors = self._helpers("keep", pods.KEEP_CONTAINER, extras.outputs)
        if result_file:
            collectors.append(self._result_reader(result_file))
        for text in extras.texts:
            mounts.add_text(text["path"], text["text"], bool(text.get("executable") or text.get("source")))
        if result == STDOUT:
            # With exec, the program gets its own signals and gives its own exit code.
            main["command"] = ["sh", "-c", f'exec "$@" > {_STDOUT_FILE}', "sh", *main["command"]]
        if fetchers:
            spec["initContainers"] = [*fetchers, *spec.get("initContainers", [])]
        if collectors:
            spec["initContainers"], spec["containers"] = [*spec.get("initContainers", []), main], collectors
            metadata = template["metadata"] = template.get("metadata") or {}
            default = {"kubectl.kubernetes.io/default-container": main["name"]}
            metadata["annotations"] = default | (metadata.get("annotations") or {})

    def _helpers(self, verb: str, name: str, transfers: list[Object]) -> list[Object]:
        """One container has the storage's credentials. Each other source has its own, with only its own Secret."""
        stored = [each for each in transfers if _is_stored(each)]
        before: list[Object] = []
        after = [self._storage_helper(verb, name, stored)] if stored else []
        for index, transfer in enumerate(each for each in transfers if not _is_stored(each)):
            helper = self._helper(verb, f"{name}-{index}", "", [transfer]) | _credentials(transfer)
            is_around_stored = any(each["path"].startswith(f"{transfer['path']}/") for each in stored)
            (before if is_around_stored else after).append(helper)
        return before + after

    def _storage_helper(self, verb: str, name: str, transfers: list[Object]) -> Object:
        storage = self._storage
        assert storage
        if self._spec.get("shareProcessNamespace") or self._spec.get("hostPID"):
            raise _invalid("A pod with artifacts cannot share processes, which have the storage's credentials.")
        if verb == "keep":
            transfers = [each | {"key": f"{storage.prefix}/{each['name']}"} for each in transfers]
        helper = self._helper(verb, name, _STORAGE_DIRECTORY if storage.directory else storage.location, transfers)
        if storage.directory:
            self._mounts.volume("perdure-storage", hostPath={"path": str(storage.directory), "type": "Directory"})
            helper["volumeMounts"].append({"name": "perdure-storage", "mountPath": _STORAGE_DIRECTORY})
        elif self._settings.storage_secret:
            helper["envFrom"] = [{"secretRef": {"name": self._settings.storage_secret}}]
        return helper

    def _helper(self, verb: str, name: str, location: str, transfers: list[Object]) -> Object:
        if not self._settings.helper_image:
            message = "Artifacts are moved by containers of Perdure's image. Set PERDURE_HELPER_IMAGE on the worker."
            raise ApplicationError(message, type="NoStorage", non_retryable=True)
        arguments, volumes = [], {}
        for transfer in transfers:
            place = self._mounts.place_of(transfer["path"].removesuffix("/"))
            volumes[place.volume] = directory = f"{_VOLUMES_DIRECTORY}/{place.volume}"
            # Kubernetes would expand $(NAME), from variables that include credentials.
            arguments.append(json.dumps(transfer | {"volume": directory, "within": place.within}).replace("$", "$$"))
        return {
            "name": name,
            "image": self._settings.helper_image,
            "command": ["python", "-P", "-m", "perdure.artifacts", verb, location],
            "args": arguments,
            "volumeMounts": [{"name": volume, "mountPath": directory} for volume, directory in volumes.items()],
            "resources": self._helper_resources(),
            "securityContext": self._helper_security(),
        }

    def _helper_resources(self) -> Object:
        """Limits only where the step has them, as a ResourceQuota may demand: files in memory count against one."""
        limited = (self._main.get("resources") or {}).get("limits") or {}
        limits = {name: limit for name, limit in _HELPER_LIMITS.items() if name in limited}
        return {"requests": _HELPER_REQUESTS, "limits": limits}

    def _helper_security(self) -> Object:
        """The user that the step names. If it names none, its files may be anyone's, and only root can read those."""
        own = self._main.get("securityContext") or {}
        identity = {field: own[field] for field in _IDENTITY_FIELDS if field in own}
        effective = (self._spec.get("securityContext") or {}) | identity
        capabilities = {"drop": ["ALL"]}
        if not effective.get("runAsUser") and not effective.get("runAsNonRoot"):
            identity["runAsUser"], capabilities["add"] = 0, ["DAC_OVERRIDE"]
        return identity | {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": capabilities,
        }

    def _result_reader(self, path: str) -> Object:
        """Of the step's own image, so that a script with no artifacts needs no other."""
        inherited = ("image", "imagePullPolicy", "securityContext", "resources")
        program = DIRECTORY_RESULT_PROGRAM if path.endswith("/") else RESULT_PROGRAM
        return {field: self._main[field] for field in inherited if field in self._main} | {
            "name": pods.RESULT_CONTAINER,
            "command": ["sh", "-c", program, "sh", path.replace("$", "$$")],
            "volumeMounts": [self._mounts.covering(path)],
        }


def _is_stored(transfer: Object) -> bool:
    return not transfer.keys() & {"url", "bucket", "git"} or transfer.get("bucket", "").startswith(STORAGE_SCHEME)


def _directory_to_share(output: str) -> str:
    """A file cannot be mounted before it exists, so its directory is. Nothing can be mounted at the root."""
    parent = posixpath.dirname(output)
    return output if parent == "/" else parent


def _credentials(transfer: Object) -> Object:
    if not (secret := transfer.get("secret")):
        return {}
    if "bucket" in transfer:
        return {"envFrom": [{"secretRef": {"name": secret}}]}
    keys = ("username", "password", "token")
    sources = {key: {"secretKeyRef": {"name": secret, "key": key, "optional": True}} for key in keys}
    return {"env": [{"name": f"PERDURE_{key.upper()}", "valueFrom": source} for key, source in sources.items()]}


def _expand(declared: Object) -> Iterator[Object]:
    """The transfers of one input. A list or a mapping of artifacts is a directory that has each."""
    if "from" not in declared:
        yield declared
        return
    path, value = declared["path"], declared["from"]
    if value is None:
        if not declared.get("optional"):
            message = f"The artifact for {path} is null. The step that gives it may have been skipped, or have failed."
            raise ApplicationError(message, type="MissingArtifact", non_retryable=True)
    elif isinstance(value, list) or (isinstance(value, dict) and not isinstance(value.get("sha256"), str)):
        yield {"path": path, "directory": True}
        for name, each in _entries(value):
            if "/" in name or path_problem(f"{path}/{name}"):
                raise _invalid(f"{name!r:.80} cannot be the name of a file in {path}.")
            yield from _expand(declared | {"path": f"{path}/{name}", "from": each})
    else:
        try:
            Reference.model_validate(value)
        except ValidationError:
            example = "${steps.NAME.output.artifacts.NAME}"
            raise _invalid(f"The value for {path} is not an artifact, such as {example}: {value!r:.200}") from None
        yield declared


def _entries(value: list[Any] | Object) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    # Padded, so that the names sort in the list's order.
    width = len(str(len(value) - 1))
    return [(f"{index:0{width}}", each) for index, each in enumerate(value)]


def _invalid(message: str) -> ApplicationError:
    return ApplicationError(message, type="InvalidArtifact", non_retryable=True)

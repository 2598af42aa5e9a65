"""Puts paths of a container on volumes, so that the pod's other containers can reach them."""

import posixpath
from typing import NamedTuple

from perdure.definitions.kube import Object
from perdure.failures import ApplicationError
from perdure_model.definition.containers.arguments import MAX_TEXT_BYTES

_FILES_VOLUME = "perdure-files"
_TEXTS_VOLUME = "perdure-texts"


class Place(NamedTuple):
    volume: str
    within: str


class Mounts:
    """Changes the pod template and the container that it is given."""

    def __init__(self, template: Object, container: Object) -> None:
        self._template = template
        self._container = container
        self._text_bytes = 0

    def add_claim(self, path: str, claim: str) -> None:
        name = f"perdure-claim-{len(self._template['spec'].get('volumes') or [])}"
        volumes = self._template["spec"].get("volumes") or []
        # The kubelet cannot mount one claim as two volumes of a pod.
        same = (each for each in volumes if (each.get("persistentVolumeClaim") or {}).get("claimName") == claim)
        volume = next(same, None) or self.volume(name, persistentVolumeClaim={"claimName": claim})
        self._mount(name=volume["name"], mountPath=path)

    def add_text(self, path: str, text: str, executable: bool) -> None:
        """Through the downward API, which needs no other object and no other container."""
        self._text_bytes += len(text.encode())
        if self._text_bytes > MAX_TEXT_BYTES:
            message = f"A step's source and texts may have {MAX_TEXT_BYTES >> 10} KiB together. Use an artifact."
            raise ApplicationError(message, type="InvalidArtifact", non_retryable=True)
        items = self.volume(_TEXTS_VOLUME, downwardAPI={"items": []})["downwardAPI"]["items"]
        name = f"text-{len(items)}"
        metadata = self._template["metadata"] = self._template.get("metadata") or {}
        metadata["annotations"] = (metadata.get("annotations") or {}) | {f"perdure.io/{name}": text}
        field = {"fieldPath": f"metadata.annotations['perdure.io/{name}']"}
        items.append({"path": name, "fieldRef": field, "mode": 0o555 if executable else 0o444})
        self._mount(name=_TEXTS_VOLUME, mountPath=path, subPath=name, readOnly=True)

    def share(self, paths: list[str]) -> None:
        """Mounts an empty directory, or a file that will be put there, at each path that is on no writable volume."""
        for path in sorted(paths, key=len):
            if not self.covering(path):
                self.volume(_FILES_VOLUME, emptyDir={})
                self._mount(name=_FILES_VOLUME, mountPath=path, subPath=str(len(self._all())))

    def place_of(self, path: str) -> Place:
        mount = self.covering(path)
        assert mount
        within = posixpath.join(mount.get("subPath") or "", posixpath.relpath(path, mount["mountPath"]))
        return Place(mount["name"], posixpath.normpath(within))

    def covering(self, path: str) -> Object | None:
        """The innermost mount that the path is on, if another container can write there too."""
        around = [each for each in self._all() if f"{path}/".startswith(each["mountPath"].rstrip("/") + "/")]
        mount = max(around, key=lambda each: len(each["mountPath"]), default=None)
        return None if not mount or mount.get("readOnly") or mount.get("subPathExpr") else mount

    def volume(self, name: str, **source: Object) -> Object:
        """The volume of that name, which is added if the pod has none."""
        spec = self._template["spec"]
        volumes: list[Object] = spec.get("volumes") or []
        spec["volumes"] = volumes
        if not any(each["name"] == name for each in volumes):
            volumes.append({"name": name, **source})
        return next(each for each in volumes if each["name"] == name)

    def _all(self) -> list[Object]:
        return self._container.get("volumeMounts") or []

    def _mount(self, **mount: str | bool) -> None:
        self._container["volumeMounts"] = [*self._all(), mount]

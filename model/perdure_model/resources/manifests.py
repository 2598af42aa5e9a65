"""Loads the files that `kubectl apply -f` takes, and reports their errors."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure_model.base import Model
from perdure_model.resources.common import API_VERSION, GROUP, Metadata
from perdure_model.resources.documents import Document, UnreadableError, read_documents
from perdure_model.resources.kinds import KINDS, ResourceKind
from perdure_model.resources.validation import FieldError, FieldPath, InvalidResource, check, suggestion

_SUFFIXES = (".yaml", ".yml", ".json")
_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
# The metadata that the API server manages. It is ignored, so that the output of `kubectl get -o yaml` can be loaded.
_SERVER_METADATA = (
    *("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
    *("managedFields", "finalizers", "ownerReferences", "selfLink"),
)


@dataclass(frozen=True)
class ManifestLocation:
    """The file, document and path at which a resource is written."""

    file: str
    document: Document
    path: FieldPath = ()
    title: str = ""

    def report(self, error: FieldError) -> str:
        line = self.document.line_of((*self.path, *error.path))
        text = ": ".join(filter(None, [f"{self.file}:{line}" if line else self.file, self.title, str(error)]))
        # A name or a key can hold a newline, or a terminal escape code.
        return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@dataclass(frozen=True)
class Manifest:
    kind: ResourceKind
    metadata: Metadata
    spec: Model
    raw_spec: dict[str, Any]
    location: ManifestLocation


@dataclass
class Manifests:
    """The contents of a set of files. Nothing may run unless `errors` is empty."""

    resources: list[Manifest] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    # The titles of the resources of other API groups.
    others: list[str] = field(default_factory=list)

    def of(self, kind: ResourceKind) -> list[Manifest]:
        return [manifest for manifest in self.resources if manifest.kind is kind]


def load_manifests(paths: Sequence[Path]) -> Manifests:
    """Each path is a file, a directory of files, or - for standard input."""
    loaded = Manifests()
    for path in paths:
        inside = sorted(each for each in path.iterdir() if each.suffix in _SUFFIXES) if path.is_dir() else [path]
        for file in inside:
            _load_file(file, loaded)
    first_locations: dict[tuple[ResourceKind, str, str | None], ManifestLocation] = {}
    for each in loaded.resources:
        first = first_locations.setdefault((each.kind, each.metadata.namespace, each.metadata.name), each.location)
        if first is not each.location and each.metadata.name:
            duplicate = FieldError(("metadata", "name"), f"it is already used in {first.file}")
            loaded.errors.append(each.location.report(duplicate))
    return loaded


def _load_file(file: Path, loaded: Manifests) -> None:
    piped = file == Path("-")
    name = "standard input" if piped else str(file)
    try:
        documents = read_documents(sys.stdin.buffer.read() if piped else file.read_bytes())
    except OSError as error:
        loaded.errors.append(f"{name}: {error.strerror}")
    except UnreadableError as error:
        loaded.errors.append(f"{name}:{error.line}: {error}" if error.line else f"{name}: {error}")
    else:
        for document in documents:
            for path, value in _items((), document.value):
                location = ManifestLocation(name, document, path, _title(value))
                try:
                    _load_resource(value, location, loaded)
                except InvalidResource as invalid:
                    loaded.errors += map(location.report, invalid.errors)


def _items(path: FieldPath, value: Any) -> Iterator[tuple[FieldPath, Any]]:
    if isinstance(value, dict) and str(value.get("kind")).endswith("List") and isinstance(value.get("items"), list):
        for index, item in enumerate(value["items"]):
            yield from _items((*path, "items", index), item)
    else:
        yield path, value


def _title(value: Any) -> str:
    match value:
        case {"kind": str(kind), "metadata": {"name": str(name)} | {"generateName": str(name)}}:
            return f"{kind:.60}/{name:.253}"
    return ""


def _load_resource(value: Any, location: ManifestLocation, loaded: Manifests) -> None:
    if (kind := _kind_of(value)) is None:
        loaded.others.append(location.title or value["kind"])
        return
    errors = [
        FieldError((key,), "unknown field" + suggestion(key, _TOP_FIELDS)) for key in value if key not in _TOP_FIELDS
    ]

    def part(name: str, model: type[Model], content: Any) -> Any:
        try:
            return check(model, content, name)
        except InvalidResource as invalid:
            errors.extend([FieldError((name,), "this field is required")] if content is None else invalid.errors)

    written = value.get("metadata")
    if isinstance(written, dict):
        written = {key: content for key, content in written.items() if key not in _SERVER_METADATA}
    metadata, spec = part("metadata", Metadata, written), part("spec", kind.spec, value.get("spec"))
    if errors:
        raise InvalidResource(errors)
    loaded.resources.append(Manifest(kind, metadata, spec, value["spec"], location))


def _kind_of(value: Any) -> ResourceKind | None:
    """None for a resource that is not Perdure's."""
    if not isinstance(value, dict):
        raise InvalidResource([FieldError((), "expected a resource, with apiVersion, kind, metadata and spec")])
    if missing := [key for key in ("apiVersion", "kind") if not isinstance(value.get(key), str)]:
        raise InvalidResource([FieldError((key,), "this field is required") for key in missing])
    version, name = value["apiVersion"], value["kind"]
    if name in KINDS and version != API_VERSION:
        raise InvalidResource([FieldError(("apiVersion",), f"expected {API_VERSION}, not {version:.80}")])
    if name not in KINDS and version.partition("/")[0] == GROUP:
        raise InvalidResource([FieldError(("kind",), f"unknown kind {name:.80}" + suggestion(name, list(KINDS)))])
    return KINDS.get(name)

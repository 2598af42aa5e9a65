"""An edit of an execution's `input` or `args`, which only the admission policy in manifests/ can always refuse."""

from perdure_model.resources.execution import ExecutionSpec
from perdure_model.resources.validation import InvalidResource, parse
from perdure_operator.kube.api import Resource
from perdure_operator.kube.cache import ResourceCache

_NOTE = "The input was edited after the start, and the run keeps the old one. For a new run, use a new name."


def spec_hash(resource: Resource) -> str:
    """Of what its run started with or, until there is one, would."""
    return resource.status["specHash"] if "runId" in resource.status else current_hash(resource)


async def note_edit(cache: ResourceCache, resource: Resource) -> Resource:
    """Says in status, and in an Event, if the spec is no longer what runs."""
    if "runId" not in resource.status or resource.status["observedGeneration"] == resource.generation:
        return resource
    edited = current_hash(resource) != spec_hash(resource)
    rest = {name: value for name, value in resource.status.items() if name != "specNote"}
    written = await cache.write_status(resource, rest | {"specNote": _NOTE} if edited else rest)
    if edited and "specNote" not in resource.status:
        await cache.api.warn(written, "EditIgnored", _NOTE)
    return written


def current_hash(resource: Resource) -> str:
    """Of the stored spec alone, so that a change to kubectl's annotation never makes a finished run start again."""
    try:
        return parse(ExecutionSpec, resource.stored_spec).fingerprint()
    except InvalidResource:
        return "invalid"

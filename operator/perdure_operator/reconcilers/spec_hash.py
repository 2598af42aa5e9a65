"""Detects an edit of a started execution's `input` or `args`, which the CRD's own rules cannot always refuse."""

from perdure_model.resources.execution import ExecutionSpec
from perdure_model.resources.validation import InvalidResource, parse
from perdure_operator.kube.api import Resource
from perdure_operator.kube.cache import ResourceCache

_NOTE = "The input was edited after the start, and the run keeps the old one. For a new run, use a new name."


def spec_hash(resource: Resource) -> str:
    """The hash of the spec that the run started with, or of the current spec if there is no run yet."""
    return resource.status["specHash"] if "runId" in resource.status else current_hash(resource)


async def note_edit(cache: ResourceCache, resource: Resource) -> Resource:
    """Reports, in status and in an Event, that the spec differs from the one that the run started with."""
    if "runId" not in resource.status or resource.status["observedGeneration"] == resource.generation:
        return resource
    edited = current_hash(resource) != spec_hash(resource)
    status = {name: value for name, value in resource.status.items() if name != "specNote"}
    if edited:
        status["specNote"] = _NOTE
    written = await cache.write_status(resource, status)
    if edited and "specNote" not in resource.status:
        await cache.api.warn(written, "EditIgnored", _NOTE)
    return written


def current_hash(resource: Resource) -> str:
    """Hashes only the stored spec, so that a change to kubectl's annotation never restarts a finished run."""
    try:
        return parse(ExecutionSpec, resource.stored_spec).fingerprint()
    except InvalidResource:
        return "invalid"

"""Prepares every start in a set of manifests as the operator would, to find what would prevent one."""

from collections.abc import Sequence
from typing import NamedTuple

from perdure_model.definition import DefinitionSpec
from perdure_model.resources.manifests import Manifest
from perdure_model.resources.validation import FieldError, find_run_spec
from perdure_operator.kube.cache import ResourceCache
from perdure_operator.kube.local_api import LocalApi
from perdure_operator.reconcilers.start_request import descendants, start_request
from perdure_operator.reconcilers.status import StopReconcile
from perdure_protocol.util.clock import Clock


class Finding(NamedTuple):
    manifest: Manifest
    error: FieldError
    # The manifests lack a definition, which a cluster may have.
    missing_definition: bool


async def dry_run(manifests: Sequence[Manifest]) -> list[Finding]:
    api = LocalApi(Clock())
    cache = ResourceCache(api)
    keys = [(await api.apply(manifest)).key for manifest in manifests]
    findings = []
    for manifest, key in zip(manifests, keys, strict=True):
        path, run = find_run_spec(manifest.spec)
        try:
            if run:
                await start_request(cache, key, run, manifest.metadata.labels)
            elif isinstance(manifest.spec, DefinitionSpec):
                await descendants(cache, key.namespace, manifest.spec)
        except StopReconcile as stop:
            error = FieldError(("spec", *path), stop.summary.message)
            findings.append(Finding(manifest, error, stop.summary.reason == "WaitingForDefinition"))
    return findings

"""Prepares every start in a set of manifests as the operator would, to find what would stop one."""

from collections.abc import Sequence
from typing import NamedTuple

from perdure_operator.kubernetes.cache import Cache
from perdure_operator.kubernetes.local import LocalApi
from perdure_operator.kubernetes.starting import descendants, start_request
from perdure_operator.kubernetes.verdict import Halt
from perdure_protocol.clock import Clock
from perdure_protocol.definition import DefinitionSpec
from perdure_protocol.resources.checking import Fault, run_in
from perdure_protocol.resources.manifests import Manifest


class Finding(NamedTuple):
    manifest: Manifest
    fault: Fault
    # It lacks a definition, which a cluster may have.
    missing: bool


async def rehearse(manifests: Sequence[Manifest]) -> list[Finding]:
    api = LocalApi(Clock())
    cache = Cache(api)
    keys = [(await api.apply(manifest)).key for manifest in manifests]
    findings = []
    for manifest, key in zip(manifests, keys, strict=True):
        path, run = run_in(manifest.spec)
        try:
            if run:
                await start_request(cache, key, run, manifest.metadata.labels)
            elif isinstance(manifest.spec, DefinitionSpec):
                await descendants(cache, key.namespace, manifest.spec)
        except Halt as halt:
            fault = Fault(("spec", *path), halt.verdict.message)
            findings.append(Finding(manifest, fault, halt.verdict.reason == "WaitingForDefinition"))
    return findings

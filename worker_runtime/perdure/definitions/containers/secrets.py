"""The Secrets that a pod can read: whether the worker may read them too, and how to mask them."""

from collections.abc import Iterator
from typing import Any

from perdure.definitions.containers.pods import STORAGE_CONTAINERS
from perdure.definitions.kube import NamespacedKubeClient, Object
from perdure.definitions.masking import SecretMasker


async def refuse_unreadable(api: NamespacedKubeClient, value: Any) -> None:
    """A pod may mount any Secret of its namespace. Reading each first keeps a step within the worker's permissions."""
    for name in dict(secrets_used(value)):
        await api.secret(name)


async def add_to_mask(api: NamespacedKubeClient, job: Object, mask: SecretMasker) -> bool:
    """Returns whether all the Job's Secrets exist."""
    used = list(secrets_used(without_storage_containers(job["spec"]["template"]["spec"])))
    found = {name: await api.secret(name) for name in dict(used)}
    for name, wanted in used:
        for key, value in (found[name] or {}).items():
            if wanted in (None, key):
                mask.add(value)
    return None not in found.values()


def without_storage_containers(spec: Object) -> Object:
    """Only those have the storage's Secret, which the worker need not be allowed to read, and they never print it."""
    return spec | {
        field: [each for each in spec.get(field, []) if each.get("name") not in STORAGE_CONTAINERS]
        for field in ("containers", "initContainers")
    }


def secrets_used(value: Any) -> Iterator[tuple[str, str | None]]:
    """Each Secret that a pod can read, with the key if it takes only one. Pull secrets never reach a container."""
    if isinstance(value, list):
        for each in value:
            yield from secrets_used(each)
    elif isinstance(value, dict):
        for field, each in value.items():
            if field in ("secretKeyRef", "secretRef", "secret", "nodePublishSecretRef") and isinstance(each, dict):
                if name := each.get("name") or each.get("secretName"):
                    yield str(name), each.get("key")
            else:
                yield from secrets_used(each)

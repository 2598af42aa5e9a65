"""The Secrets that a pod can read: whether the worker may read them too, and how to mask them."""

import re
from collections.abc import Iterator
from typing import Any

from perdure.definitions.containers.pods import FETCH_CONTAINER, KEEP_CONTAINER
from perdure.definitions.kube import NamespacedKubeClient, Object
from perdure.definitions.masking import SecretMasker

# With no number, it is the container that has the storage's Secret.
_MOVES_ARTIFACTS = re.compile(rf"({FETCH_CONTAINER}|{KEEP_CONTAINER})(?P<number>-[0-9]+)?")


async def refuse_unreadable(api: NamespacedKubeClient, value: Any) -> None:
    """A pod may mount any Secret of its namespace. Reading each first keeps a step within the worker's permissions."""
    for name in dict(secrets_used(value)):
        await api.secret(name)


async def add_to_mask(api: NamespacedKubeClient, job: Object, mask: SecretMasker, container: str = "") -> bool:
    """For the step's output and logs, and that container's log. Returns whether all those Secrets exist."""
    spec = dict(job["spec"]["template"]["spec"])
    for field in ("containers", "initContainers"):
        spec[field] = [each for each in spec.get(field, []) if _may_show_secrets(each.get("name", ""), container)]
    used = list(secrets_used(spec))
    found = {name: await api.secret(name) for name in dict(used)}
    for name, wanted in used:
        for key, value in (found[name] or {}).items():
            if wanted in (None, key):
                mask.add(value)
    return None not in found.values()


def _may_show_secrets(container: str, shown: str) -> bool:
    """The step never sees a transfer's Secret, whose values, such as a region or `true`, would garble its result.

    The worker need not be allowed to read the storage's Secret, which is never printed.
    """
    mover = _MOVES_ARTIFACTS.fullmatch(container)
    return not mover or (container == shown and bool(mover["number"]))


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

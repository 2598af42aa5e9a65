"""The PersistentVolumeClaims of volume steps."""

from perdure.definitions.containers.pods import WORKFLOW_ANNOTATION, annotation
from perdure.definitions.kube import KubernetesError, NamespacedKubeClient, Object, unless_gone

_CLAIMS = "persistentvolumeclaims"


async def create(api: NamespacedKubeClient, metadata: Object, spec: Object) -> None:
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}
    # A worker that could not remove it should fail now.
    if not await api.get(_CLAIMS, metadata["name"]):
        await api.send("POST", _CLAIMS, body=claim, fieldValidation="Strict")


async def remove(api: NamespacedKubeClient, name: str, workflow_id: str) -> None:
    claim = await api.get(_CLAIMS, name)
    # A rerun leaves its source's volumes alone.
    if claim and annotation(claim, WORKFLOW_ANNOTATION) == workflow_id:
        with unless_gone():
            await api.send("DELETE", _CLAIMS, name)


async def remove_all(api: NamespacedKubeClient, selector: str, workflow_id: str) -> None:
    try:
        claims = (await api.get(_CLAIMS, labelSelector=selector))["items"]
    except KubernetesError as error:
        # A worker whose steps have only services is given no rights over claims.
        if error.status != 403:
            raise
        return
    for claim in claims:
        await remove(api, claim["metadata"]["name"], workflow_id)

"""Copies the API's CA bundle into each namespace that has a ConfigMap named perdure-ca."""

import logging

from perdure_operator.kube.api import ApiError
from perdure_operator.kube.client import KubeClient

log = logging.getLogger(__name__)

CONFIG_MAP = "perdure-ca"


async def distribute_ca(client: KubeClient, system_namespace: str) -> None:
    # RBAC can limit a list to one name only if the list asks for that name.
    query = {"fieldSelector": f"metadata.name={CONFIG_MAP}", "resourceVersion": "0"}
    try:
        listed = await client.request("GET", "/api/v1/configmaps", query=query)
    except ApiError as error:
        log.warning("Cannot list the ConfigMaps named %s: %s", CONFIG_MAP, error)
        return
    bundles = {each["metadata"]["namespace"]: each.get("data", {}).get("ca.crt") for each in listed["items"]}
    for namespace, bundle in bundles.items():
        if bundles.get(system_namespace) not in (None, bundle):
            path = f"/api/v1/namespaces/{namespace}/configmaps/{CONFIG_MAP}"
            try:
                await client.request("PATCH", path, {"data": {"ca.crt": bundles[system_namespace]}})
            except ApiError as error:
                log.warning("Cannot give the CA to the namespace %s: %s", namespace, error)

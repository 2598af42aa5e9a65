"""Gives the API's CA to any namespace that asks, by having a ConfigMap of its name."""

import logging

from perdure_operator.kube.api import ApiError
from perdure_operator.kube.client import KubeClient

log = logging.getLogger(__name__)

CONFIG_MAP = "perdure-ca"


async def distribute_ca(connection: KubeClient, home: str) -> None:
    # RBAC can limit a list to one name only if the list asks for that name.
    query = {"fieldSelector": f"metadata.name={CONFIG_MAP}", "resourceVersion": "0"}
    try:
        listed = await connection.request("GET", "/api/v1/configmaps", query=query)
    except ApiError as error:
        log.warning("Cannot list the ConfigMaps named %s: %s", CONFIG_MAP, error)
        return
    held = {each["metadata"]["namespace"]: each.get("data", {}).get("ca.crt") for each in listed["items"]}
    for namespace, bundle in held.items():
        if held.get(home) not in (None, bundle):
            path = f"/api/v1/namespaces/{namespace}/configmaps/{CONFIG_MAP}"
            try:
                await connection.request("PATCH", path, {"data": {"ca.crt": held[home]}})
            except ApiError as error:
                log.warning("Cannot give the CA to the namespace %s: %s", namespace, error)

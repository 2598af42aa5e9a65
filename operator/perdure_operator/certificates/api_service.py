"""Registers the external metrics API, unless something else serves it. `kubectl apply` would take it over."""

import base64

from perdure_operator.kubernetes.api import Stale
from perdure_operator.kubernetes.connection import Connection

_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"
_NAME = "v1beta1.external.metrics.k8s.io"
_OWNER = "perdure-external-metrics"


async def register(connection: Connection, namespace: str, authorities: bytes) -> str:
    """Returns what it found or did."""
    service = {"namespace": namespace, "name": "perdure", "port": 8443}
    spec = {
        "group": "external.metrics.k8s.io",
        "version": "v1beta1",
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
        "service": service,
        "caBundle": base64.b64encode(authorities).decode(),
    }
    try:
        held = await connection.request("GET", f"{_SERVICES}/{_NAME}")
    except Stale:
        # With an owner it goes when the component does. Left behind, it would block the deletion of any namespace.
        role = await connection.request("GET", f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{_OWNER}")
        owner = {
            "apiVersion": role["apiVersion"],
            "kind": "ClusterRole",
            "name": _OWNER,
            "uid": role["metadata"]["uid"],
        }
        metadata = {"name": _NAME, "ownerReferences": [owner]}
        await connection.request("POST", _SERVICES, {"metadata": metadata, "spec": spec})
        return f"Registered {_NAME}."
    if (other := held["spec"].get("service") or {}) != service:
        return f"{_NAME} belongs to {other.get('namespace')}/{other.get('name')}, and is left alone."
    if held["spec"].get("caBundle") != spec["caBundle"]:
        await connection.request("PUT", f"{_SERVICES}/{_NAME}", held | {"spec": spec})
    return f"{_NAME} is up to date."

"""Kubernetes API access for Job and HTTP steps: in one namespace, with the worker's own permissions."""

import asyncio
import base64
import importlib
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from perdure.failures import ApplicationError

if TYPE_CHECKING:
    from perdure_protocol.util.kube_http import KubeHttpClient


class KubernetesError(ApplicationError):
    """An error response from the API server. The activity's retry policy repeats the request if it is transient."""

    def __init__(self, status: int, message: str) -> None:
        transient = status in (401, 408, 409, 429) or status >= 500
        super().__init__(f"Kubernetes refused: {message}", type="KubernetesError", non_retryable=not transient)
        self.status = status


class NoCluster(ApplicationError):
    def __init__(self, message: str) -> None:
        super().__init__(message, non_retryable=True)


class NamespacedKubeClient:
    def __init__(self, client: "KubeHttpClient", namespace: str) -> None:
        self._client = client
        self._namespace = quote(namespace, safe="")

    async def send(self, method: str, resource: str, *names: str, body: Any = None, **query: str | int) -> bytes:
        group = "apis/batch" if resource == "jobs" else "api"
        path = "/".join([f"/{group}/v1/namespaces/{self._namespace}/{resource}", *(quote(n, safe="") for n in names)])
        response = await self._client.send(method, path, body, query)
        data: bytes = response.data
        if response.status >= 300:
            is_status = response.headers.get("Content-Type") == "application/json"
            message = json.loads(data).get("message", "") if is_status else response.reason
            raise KubernetesError(response.status, message)
        return data

    async def get(self, resource: str, *names: str, **query: str) -> Any:
        """Returns None if there is no such object."""
        try:
            return json.loads(await self.send("GET", resource, *names, **query))
        except KubernetesError as error:
            if error.status != 404:
                raise
            return None

    async def secret(self, name: str) -> dict[str, bytes] | None:
        found = await self.get("secrets", name)
        if found is None:
            return None
        return {key: base64.b64decode(value or "") for key, value in found.get("data", {}).items()}


def is_configured() -> bool:
    # Never ~/.kube/config: trying a workflow on a laptop must not start Jobs in whichever cluster is current.
    return bool(os.environ.get("KUBECONFIG")) or "KUBERNETES_SERVICE_HOST" in os.environ


@asynccontextmanager
async def connect(namespace: str) -> AsyncIterator[NamespacedKubeClient]:
    if not is_configured():
        raise NoCluster("Jobs and Secrets need a cluster. Run the worker in a pod, or set KUBECONFIG.")
    # The import takes most of a second, so it must not block the event loop.
    kube_http = await asyncio.to_thread(importlib.import_module, "perdure_protocol.util.kube_http")
    try:
        configuration = await kube_http.load_configuration(os.environ.get("KUBECONFIG"))
    except kube_http.ConfigError as error:
        raise NoCluster(f"The worker has no usable Kubernetes credentials: {error}") from None
    # Makes reads obey Retry-After.
    configuration.client_go_retries = True
    async with kube_http.KubeHttpClient(configuration) as client:
        yield NamespacedKubeClient(client, namespace)

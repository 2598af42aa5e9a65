"""The Kubernetes API, with the worker's own rights, in one namespace."""

import asyncio
import base64
import importlib
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import perdure

_TIMEOUT_SECONDS = 30


class Refusal(perdure.ApplicationError):
    """The API server's answer, when it is not a success."""

    def __init__(self, status: int, message: str) -> None:
        passing = status in (401, 408, 409, 429) or status >= 500
        super().__init__(f"Kubernetes refused: {message}", type="KubernetesError", non_retryable=not passing)
        self.status = status


class NoCluster(perdure.ApplicationError):
    def __init__(self, message: str) -> None:
        super().__init__(message, non_retryable=True)


class NamespacedKubeClient:
    """Objects are plain JSON: the client's own models would drop a misspelt field that the server can report."""

    def __init__(self, client: Any, namespace: str) -> None:
        self._client = client
        self._namespace = quote(namespace, safe="")

    async def send(self, method: str, resource: str, *names: str, body: Any = None, **query: str | int) -> bytes:
        group = "apis/batch" if resource == "jobs" else "api"
        path = "/".join([f"/{group}/v1/namespaces/{self._namespace}/{resource}", *(quote(n, safe="") for n in names)])
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
        data: bytes = await response.read()
        if response.status >= 300:
            is_status = response.headers.get("Content-Type") == "application/json"
            raise Refusal(response.status, json.loads(data).get("message", "") if is_status else response.reason)
        return data

    async def get(self, resource: str, *names: str, **query: str) -> Any:
        """None if there is no such object."""
        try:
            return json.loads(await self.send("GET", resource, *names, **query))
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            return None

    async def secret(self, name: str) -> dict[str, bytes] | None:
        found = await self.get("secrets", name)
        return found and {key: base64.b64decode(value or "") for key, value in found.get("data", {}).items()}


def is_configured() -> bool:
    # Never ~/.kube/config: trying a workflow on a laptop must not start Jobs in whichever cluster is current.
    return bool(os.environ.get("KUBECONFIG")) or "KUBERNETES_SERVICE_HOST" in os.environ


@asynccontextmanager
async def connect(namespace: str) -> AsyncIterator[NamespacedKubeClient]:
    if not is_configured():
        raise NoCluster("Jobs and Secrets need a cluster. Run the worker in a pod, or set KUBECONFIG.")
    # The import takes most of a second.
    kubernetes = await asyncio.to_thread(importlib.import_module, "kubernetes.aio")
    configuration = kubernetes.client.Configuration()
    # Reads then obey Retry-After.
    configuration.client_go_retries = True
    try:
        if kubeconfig := os.environ.get("KUBECONFIG"):
            await kubernetes.config.load_kube_config(
                kubeconfig, client_configuration=configuration, persist_config=False
            )
        else:
            kubernetes.config.load_incluster_config(client_configuration=configuration)
    except kubernetes.config.ConfigException as error:
        raise NoCluster(f"The worker has no usable Kubernetes credentials: {error}") from None
    async with kubernetes.client.ApiClient(configuration) as client:
        yield NamespacedKubeClient(client, namespace)

"""Kubernetes API access for steps, with the worker's own permissions."""

import asyncio
import base64
import copy
import importlib
import json
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from perdure.failures import ApplicationError

if TYPE_CHECKING:
    from perdure_protocol.util.kube_http import KubeHttpClient

# The time limit for a watch, or for reading a log.
STREAM_SECONDS = 90
MAX_REQUESTS_IN_FLIGHT = 16

Object = dict[str, Any]


class KubernetesError(ApplicationError):
    """An error response from the API server. The activity's retry policy repeats the request if it is transient."""

    def __init__(self, status: int, message: str) -> None:
        transient = status in (401, 408, 409, 429) or status >= 500
        super().__init__(f"Kubernetes refused: {message}", type="KubernetesError", non_retryable=not transient)
        self.status = status
        self.reason = message


class NoCluster(ApplicationError):
    def __init__(self, message: str) -> None:
        super().__init__(message, non_retryable=True)


class NamespacedKubeClient:
    """A `resource` is jobs or one of the core API's, in the client's namespace; or else the path of any collection."""

    def __init__(self, client: "KubeHttpClient", namespace: str) -> None:
        self._client = client
        self.namespace = namespace
        # A request waits for its turn here, where its time limit is not running. Otherwise a thousand Jobs that start
        # together would time out in the queue, and their retries would keep the API server overloaded.
        self._turns = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)

    def in_namespace(self, namespace: str) -> "NamespacedKubeClient":
        other = copy.copy(self)
        other.namespace = namespace
        return other

    async def close(self) -> None:
        await self._client.close()  # type: ignore[no-untyped-call]

    async def send(
        self, method: str, resource: str, *names: str, body: Any = None, content_type: str = "", **query: str | int
    ) -> bytes:
        headers = {"Content-Type": content_type} if content_type else {}
        async with self._turns:
            response = await self._client.send(method, self._path(resource, names), body, query, headers)
        await _raise_if_refused(response)
        return bytes(response.data)

    @asynccontextmanager
    async def stream(
        self, resource: str, *names: str, accept: str = "*/*", **query: str | int
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Gives the body of a GET, in chunks as they come."""
        path = self._path(resource, names)
        response = await self._client.begin("GET", path, None, query, {"Accept": accept}, STREAM_SECONDS)
        async with response.response as body:
            await _raise_if_refused(response)
            yield body.content.iter_any()

    def _path(self, resource: str, names: Sequence[str]) -> str:
        if not resource.startswith("/"):
            group = "apis/batch" if resource == "jobs" else "api"
            resource = f"/{group}/v1/namespaces/{quote(self.namespace, safe='')}/{resource}"
        return "/".join([resource, *(quote(name, safe="") for name in names)])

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


class SharedConnection:
    """One pool of connections for all of a worker's Jobs, opened when the first needs it."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._api: NamespacedKubeClient | None = None
        self._opening = asyncio.Lock()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[NamespacedKubeClient]:
        async with self._opening:
            api = self._api = self._api or await _open(self._namespace)
        try:
            yield api
        except KubernetesError as error:
            # The credentials have expired, and the next connection loads them again.
            if error.status == 401 and self._api is api:
                await self.close()
            raise

    async def close(self) -> None:
        api, self._api = self._api, None
        if api:
            await api.close()


@asynccontextmanager
async def connect(namespace: str) -> AsyncIterator[NamespacedKubeClient]:
    api = await _open(namespace)
    try:
        yield api
    finally:
        await api.close()


@contextmanager
def unless_gone() -> Iterator[None]:
    try:
        yield
    except KubernetesError as error:
        if error.status != 404:
            raise


async def _open(namespace: str) -> NamespacedKubeClient:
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
    return NamespacedKubeClient(kube_http.KubeHttpClient(configuration), namespace)


async def _raise_if_refused(response: Any) -> None:
    if response.status >= 300:
        is_status = response.headers.get("Content-Type") == "application/json"
        message = json.loads(await response.read()).get("message", "") if is_status else response.reason
        raise KubernetesError(response.status, message)

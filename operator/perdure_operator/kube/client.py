"""Requests to the API server, with JSON in and out. The generated models would cost more than the requests."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
import yaml
from kubernetes import aio
from kubernetes.aio.utils import is_retry_after_response, retry_after_seconds

from perdure_operator.kube.api import ApiError, ConflictOrNotFound, Json
from perdure_protocol.errors import InvalidArgument

# The package is only partly annotated.
client: Any = aio.client
config: Any = aio.config

_TIMEOUT_SECONDS = 30
# A request is sent again when the server says how long to wait, or refuses its token.
_ATTEMPTS = 4


async def read_kubeconfig(kubeconfig: Path) -> Any:
    """Reading it again runs its credential plugin again."""
    configuration = client.Configuration()
    await config.load_kube_config(str(kubeconfig), client_configuration=configuration, persist_config=False)
    return configuration


def context_namespace(kubeconfig: Path) -> str:
    _, current = config.list_kube_config_contexts(str(kubeconfig))
    return str(current["context"].get("namespace", "default"))


class KubeClient:
    def __init__(self, kubeconfig: Path, configuration: Any) -> None:
        self._kubeconfig = kubeconfig
        self._client = client.ApiClient(configuration)
        self._client.user_agent = "perdure-operator"

    @classmethod
    async def open(cls, kubeconfig: Path) -> "KubeClient":
        try:
            return cls(kubeconfig, await read_kubeconfig(kubeconfig))
        except (config.ConfigException, OSError, yaml.YAMLError, TypeError) as error:
            raise InvalidArgument(f"The kubeconfig {kubeconfig} cannot be used: {error}") from None

    async def close(self) -> None:
        await self._client.close()

    async def request(
        self, method: str, path: str, body: Json | None = None, query: Mapping[str, str] | None = None
    ) -> Json:
        """Raises Stale if the object has changed or gone, or a new one's name is taken; else ApiError."""
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                for _ in range(_ATTEMPTS):
                    response = await self._send(method, path, body, query or {})
                    if response.status < 300:
                        answer: Json = json.loads(response.data)
                        return answer
                    if is_retry_after_response(response):
                        await asyncio.sleep(retry_after_seconds(response) or 0)
                    elif response.status != 401:
                        break
        except (aiohttp.ClientError, OSError, ValueError, config.ConfigException) as error:
            raise ApiError(f"{method} {path} failed: {str(error) or 'it took too long'}") from None
        said = response.data[:1000].decode(errors="replace").strip()
        # A creation also gets 404 in a missing namespace, and 409 when it races another for a ResourceQuota.
        stale = '"AlreadyExists"' in said if method == "POST" else response.status in (404, 409)
        raise (ConflictOrNotFound if stale else ApiError)(f"{method} {path} gave {response.status}: {said}")

    async def _send(self, method: str, path: str, body: Json | None, query: Mapping[str, str]) -> Any:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        _, url, headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(method, url, headers, body)
        await response.read()
        if response.status == 401:
            # The client reads a token once, and the kubelet replaces a pod's.
            self._client.configuration.api_key = (await read_kubeconfig(self._kubeconfig)).api_key
        return response

"""Requests to the API server, with JSON in and out. The generated models would cost more than the requests."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
import yaml
from kubernetes import aio

from perdure_operator.kubernetes.api import ApiError, Json, Stale
from perdure_protocol.errors import InvalidArgument

# The package is only partly annotated.
client: Any = aio.client
config: Any = aio.config

_TIMEOUT_SECONDS = 30


async def read_kubeconfig(kubeconfig: Path) -> Any:
    """Reading it again runs its credential plugin again."""
    configuration = client.Configuration()
    await config.load_kube_config(str(kubeconfig), client_configuration=configuration, persist_config=False)
    return configuration


def context_namespace(kubeconfig: Path) -> str:
    _, current = config.list_kube_config_contexts(str(kubeconfig))
    return str(current["context"].get("namespace", "default"))


class Connection:
    def __init__(self, kubeconfig: Path, configuration: Any) -> None:
        self._kubeconfig = kubeconfig
        self._client = client.ApiClient(configuration)
        self._client.user_agent = "perdure-operator"

    @classmethod
    async def open(cls, kubeconfig: Path) -> "Connection":
        try:
            return cls(kubeconfig, await read_kubeconfig(kubeconfig))
        except (config.ConfigException, OSError, yaml.YAMLError, TypeError) as error:
            raise InvalidArgument(f"The kubeconfig {kubeconfig} cannot be used: {error}") from None

    async def close(self) -> None:
        await self._client.close()

    async def request(
        self, method: str, path: str, body: Json | None = None, query: Mapping[str, str] | None = None
    ) -> Json:
        """Raises Stale for Not Found and Conflict, and ApiError for any other failure."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        _, url, headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
        try:
            response = await self._client.call_api(method, url, headers, body, _request_timeout=timeout)
            data = await response.read()
            if response.status < 300:
                answer: Json = json.loads(data)
                return answer
            if response.status == 401:
                self._client.configuration.api_key = (await read_kubeconfig(self._kubeconfig)).api_key
        except (aiohttp.ClientError, OSError, ValueError, config.ConfigException) as error:
            raise ApiError(f"{method} {path} failed: {str(error) or 'no answer came'}") from None
        kind = Stale if response.status in (404, 409) else ApiError
        raise kind(f"{method} {path} gave {response.status}: {data[:1000].decode(errors='replace').strip()}")

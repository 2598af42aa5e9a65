"""The HTTP client for the Kubernetes API that the operator and workers share. Each caller has its own retry policy.

Bodies are plain JSON: the `kubernetes` package's models are slow, and drop a misspelt field that the server can report.
Importing this module takes most of a second, so a worker imports it on first use.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kubernetes import aio

# The package is only partly annotated.
_aio: Any = aio
ConfigError: type[Exception] = _aio.config.ConfigException

TIMEOUT_SECONDS = 30


async def load_configuration(kubeconfig: Path | str | None) -> Any:
    """Loads a kubeconfig, running its credential plugin each time. With None, loads the pod's ServiceAccount."""
    configuration = _aio.client.Configuration()
    if kubeconfig:
        await _aio.config.load_kube_config(str(kubeconfig), client_configuration=configuration, persist_config=False)
    else:
        _aio.config.load_incluster_config(client_configuration=configuration)
    return configuration


class KubeHttpClient(aio.client.ApiClient):
    async def send(
        self, method: str, path: str, body: Any, query: Mapping[str, str | int], headers: Mapping[str, str] = {}
    ) -> Any:
        """Returns the response, whatever its status, with its body in `data`."""
        response = await self.begin(method, path, body, query, headers, TIMEOUT_SECONDS)
        await response.read()
        return response

    async def begin(
        self,
        method: str,
        path: str,
        body: Any,
        query: Mapping[str, str | int],
        headers: Mapping[str, str],
        timeout: float,
    ) -> Any:
        """Returns the response before its body has been read. Its attribute `response` is aiohttp's."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        # A pod's log is not JSON.
        headers = {"Accept": "application/json, */*", "Content-Type": content_type, **headers}
        _, url, all_headers, _, _ = await self.param_serialize(
            method, path, query_params=list(query.items()), header_params=headers, auth_settings=["BearerToken"]
        )
        return await self.call_api(method, url, all_headers, body, _request_timeout=timeout)

"""The ConfigMaps that expressions read. A run reads each once, when a step first needs it, and keeps its values."""

import asyncio

from perdure.activities import activity
from perdure.activity_context import activity_info
from perdure.definitions import kube
from perdure.definitions.run_state import RunState
from perdure.failures import ApplicationError
from perdure.options import RetryPolicy


@activity(name="perdure.configmap", retry=RetryPolicy(max_attempts=10, max_interval=30))
async def read_config_map(name: str) -> dict[str, str]:
    namespace = activity_info().namespace
    async with kube.connect(namespace) as api:
        found = await api.get("configmaps", name)
    if found is None:
        message = f"There is no ConfigMap {name} in the namespace {namespace}."
        raise ApplicationError(message, type="MissingConfigMap", non_retryable=True)
    return dict(found.get("data", {}))


class ConfigMapLoader:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._one_at_a_time: asyncio.Lock | None = None

    async def load(self, names: list[str]) -> None:
        loaded = self._run.progress.config_maps
        if all(name in loaded for name in names):
            return
        self._one_at_a_time = self._one_at_a_time or asyncio.Lock()
        async with self._one_at_a_time:
            for name in names:
                if name not in loaded:
                    with self._run.throttle.one_pending():
                        loaded[name] = await read_config_map.options(summary=f"ConfigMap {name}")(name)

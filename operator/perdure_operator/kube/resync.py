"""Periodic relisting, which corrects the cache within 30 s if a watch misses a change."""

import asyncio
import logging

from perdure_model.resources.kinds import KINDS
from perdure_operator.kube.api import ApiError
from perdure_operator.kube.cache import ResourceCache
from perdure_operator.kube.cluster_api import ClusterApi
from perdure_protocol.util.background import run_forever

log = logging.getLogger(__name__)

_MAX_INTERVAL_SECONDS = 30


async def resync(api: ClusterApi, cache: ResourceCache) -> None:
    """Lists only unfinished resources, so the cost does not grow with the number of finished ones."""
    for kind in KINDS.values():
        expected = [each.key for each in cache.list(kind) if not each.finished]
        listed = {cache.upsert(each).key for each in await api.list_all_unfinished(kind)}
        for key in expected:
            cached = cache.get(kind, key)
            if key not in listed and cached and not cached.finished:
                await cache.fetch(kind, key)


async def resync_forever(api: ClusterApi, cache: ResourceCache) -> None:
    loop = asyncio.get_running_loop()
    started_at = loop.time()

    async def wait_and_resync() -> None:
        # The interval starts short, because kopf lists every finished resource before it watches for new ones.
        uptime = loop.time() - started_at
        await asyncio.sleep(min(max(uptime / 20, 1), _MAX_INTERVAL_SECONDS))
        try:
            await resync(api, cache)
        except ApiError as error:
            log.warning("Cannot list resources: %s", error)

    await run_forever(wait_and_resync, 0)

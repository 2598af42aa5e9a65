"""/metrics: what this process's roles and store have to say."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial

from aiohttp import web
from prometheus_client.core import Metric

from perdure_cluster.store.etcd.quota_monitor import QuotaMonitor
from perdure_cluster.store.interface import Store
from perdure_cluster.store.metered import MeteredStore
from perdure_controller.metrics import HistoryMetrics
from perdure_matching import metrics as matching
from perdure_operator.frontend.metrics import MeteredApi, collect_queues
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import CallError
from perdure_protocol.util.metrics import CONTENT_TYPE, exposition, metric_family, single_metric
from perdure_server.host import Host

log = logging.getLogger(__name__)

# Prometheus waits ten seconds by default.
_ASKING_SECONDS = 5


class Metrics:
    def __init__(self, store: Store, space: QuotaMonitor | None) -> None:
        self.store = MeteredStore(store)
        self._at_hand: list[Callable[[], Iterable[Metric]]] = [self.store.collect]
        if space:
            self._at_hand.append(partial(_of_space, space))
        # These ask the store or other hosts, which may be what has gone wrong.
        self._asked: dict[str, Callable[[], Awaitable[list[Metric]]]] = {}
        self._one_at_a_time = asyncio.Lock()

    def of_api(self, api: Handlers) -> Handlers:
        metered = MeteredApi(api)
        self._at_hand.append(metered.collect)
        return metered

    def route_for(self, host: Host) -> web.RouteDef:
        self._at_hand.append(lambda: [single_metric("member", "1 while this host holds its lease.", host.is_member)])
        if host.history:
            history = HistoryMetrics(host.history.runs, host.store)
            self._at_hand.append(history.collect)
            self._asked["queue_lag"] = history.collect_lag
        if host.matching:
            self._at_hand.append(partial(matching.collect, host.matching))
        if frontend := host.handlers.get("frontend"):
            is_mine = partial(host.membership.owns, "frontend")
            self._asked["task_queues"] = partial(collect_queues, frontend, host.namespaces, is_mine)
        return web.get("/metrics", self._scrape)

    async def _scrape(self, _: web.Request) -> web.Response:
        async with self._one_at_a_time:
            answers = dict(zip(self._asked, await asyncio.gather(*map(_ask, self._asked.values())), strict=True))
        failed: dict[tuple[str, ...], float] = {(part,): answer is None for part, answer in answers.items()}
        metrics = [
            *(metric for collect in self._at_hand for metric in collect()),
            *(metric for answer in answers.values() for metric in answer or ()),
            metric_family("scrape_incomplete", "1 if this part could not be read, and is left out.", "part", failed),
        ]
        return web.Response(body=exposition(metrics), headers={"Content-Type": CONTENT_TYPE})


def _of_space(space: QuotaMonitor) -> Iterator[Metric]:
    yield single_metric("etcd_used_bytes", "Space in use on etcd's fullest member.", space.used_bytes)
    yield single_metric("etcd_file_bytes", "The size of its file, which only defragmenting shrinks.", space.file_bytes)
    yield single_metric("etcd_quota_bytes", "etcd's quota.", space.quota_bytes)
    yield single_metric("etcd_refusing_starts", "1 while new workflows are refused for lack of space.", space.refusing)


async def _ask(collect: Callable[[], Awaitable[list[Metric]]]) -> list[Metric] | None:
    try:
        async with asyncio.timeout(_ASKING_SECONDS):
            return await collect()
    except (CallError, TimeoutError) as error:
        log.info("Some metrics are left out: %r", error)
        return None

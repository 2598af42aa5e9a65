"""The /metrics route, which collects the metrics of this process's roles and store."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial

from aiohttp import web
from prometheus_client.core import Metric

from perdure_cluster.store.etcd.quota_monitor import QuotaMonitor
from perdure_cluster.store.interface import Store
from perdure_cluster.store.metered import MeteredStore
from perdure_controller.metrics import HistoryMetrics, collect_move, collect_shares
from perdure_matching import metrics as matching
from perdure_operator.frontend.metrics import MeteredApi, collect_queues
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import CallError
from perdure_protocol.util.metrics import CONTENT_TYPE, exposition, metric_family, single_metric
from perdure_server.host import Host

log = logging.getLogger(__name__)

# Prometheus' scrape timeout is ten seconds by default.
_COLLECT_TIMEOUT_SECONDS = 5


class Metrics:
    def __init__(self, store: Store, space: QuotaMonitor | None) -> None:
        self.store = MeteredStore(store)
        self._local_collectors: list[Callable[[], Iterable[Metric]]] = [self.store.collect]
        if space:
            self._local_collectors.append(partial(_collect_space, space))
        # These collectors call the store or other hosts, so they may fail or time out without failing the scrape.
        self._remote_collectors: dict[str, Callable[[], Awaitable[list[Metric]]]] = {}
        self._scrape_lock = asyncio.Lock()

    def instrument_api(self, api: Handlers) -> Handlers:
        metered = MeteredApi(api)
        self._local_collectors.append(metered.collect)
        return metered

    def route_for(self, host: Host) -> web.RouteDef:
        help = "1 while this host holds its lease."
        self._local_collectors.append(lambda: [single_metric("member", help, host.membership.is_member)])
        if host.history:
            history = HistoryMetrics(host.history.runs, host.store)
            self._local_collectors.append(history.collect)
            self._local_collectors.append(partial(collect_shares, host.history.shares, host.history.forecast))
            self._remote_collectors["queue_lag"] = history.collect_lag
            clock = host.history.runs.clock
            self._remote_collectors["move"] = partial(collect_move, host.history.finished, host.store, clock)
        if host.matching:
            self._local_collectors.append(partial(matching.collect, host.matching))
        if frontend := host.handlers.get("frontend"):
            is_mine = partial(host.membership.owns, "frontend")
            self._remote_collectors["task_queues"] = partial(collect_queues, frontend, host.namespaces, is_mine)
        return web.get("/metrics", self._scrape)

    async def _scrape(self, _: web.Request) -> web.Response:
        async with self._scrape_lock:
            results = await asyncio.gather(*map(_collect_remote, self._remote_collectors.values()))
        answers = dict(zip(self._remote_collectors, results, strict=True))
        failed: dict[tuple[str, ...], float] = {(part,): answer is None for part, answer in answers.items()}
        metrics = [
            *(metric for collect in self._local_collectors for metric in collect()),
            *(metric for answer in answers.values() for metric in answer or ()),
            metric_family("scrape_incomplete", "1 if this part could not be read, and is left out.", "part", failed),
        ]
        return web.Response(body=exposition(metrics), headers={"Content-Type": CONTENT_TYPE})


def _collect_space(space: QuotaMonitor) -> Iterator[Metric]:
    yield single_metric("etcd_used_bytes", "Space in use on etcd's fullest member.", space.used_bytes)
    yield single_metric("etcd_file_bytes", "The size of its file, which only defragmenting shrinks.", space.file_bytes)
    yield single_metric("etcd_quota_bytes", "etcd's quota.", space.quota_bytes)
    yield single_metric("etcd_refusing_starts", "1 while new workflows are refused for lack of space.", space.refusing)


async def _collect_remote(collect: Callable[[], Awaitable[list[Metric]]]) -> list[Metric] | None:
    try:
        async with asyncio.timeout(_COLLECT_TIMEOUT_SECONDS):
            return await collect()
    except (CallError, TimeoutError) as error:
        log.info("Some metrics are left out: %r", error)
        return None

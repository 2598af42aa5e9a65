"""Prometheus helpers. Metrics are built from plain counters at scrape time, so that the hot path pays nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

CONTENT_TYPE = CONTENT_TYPE_LATEST


def metric_family(name: str, help: str, labels: str, values: Mapping[Any, float]) -> Metric:
    """A counter if the name ends in _total, else a gauge. `labels` are separated by spaces."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(f"perdure_{name}", help, labels=labels.split())
    # A copy, since a worker is scraped from another thread.
    for key, value in sorted(dict(values).items()):
        metric.add_metric(key, value)
    return metric


def single_metric(name: str, help: str, value: float) -> Metric:
    return metric_family(name, help, "", {(): value})


@dataclass(frozen=True)
class _Scrape:
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def exposition(metrics: Iterable[Metric]) -> bytes:
    """In Prometheus' text format, with this process's CPU, memory and open files."""
    return generate_latest(_Scrape([*metrics, *PROCESS_COLLECTOR.collect()]))

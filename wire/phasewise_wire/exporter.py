"""A process's Prometheus metrics, labelled with who it is."""

import time
from collections.abc import Iterator
from itertools import product
from typing import TypeVar

import prometheus_client as prom

from phasewise_wire.metrics import IDENTITY_LABELS, UPTIME, Metric
from phasewise_wire.roles import Identity

_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 4, 5, 7.5)]
_Collector = TypeVar("_Collector", prom.Counter, prom.Gauge, prom.Histogram)

prom.disable_created_metrics()


class Exporter:
    def __init__(self, identity: Identity) -> None:
        self._registry = prom.CollectorRegistry()
        self._identity = {label: str(getattr(identity, name)) for name, label in IDENTITY_LABELS.items()}
        started = time.monotonic()
        self.gauge(UPTIME).set_function(lambda: time.monotonic() - started)

    def counter(self, metric: Metric) -> prom.Counter:
        return _zeroed(prom.Counter(metric.name, metric.help, metric.labels, registry=self._registry), metric)

    def gauge(self, metric: Metric) -> prom.Gauge:
        return _zeroed(prom.Gauge(metric.name, metric.help, metric.labels, registry=self._registry), metric)

    def histogram(self, metric: Metric) -> prom.Histogram:
        histogram = prom.Histogram(
            metric.name, metric.help, metric.labels, registry=self._registry, buckets=_BUCKETS
        )
        return _zeroed(histogram, metric)

    def collect(self) -> Iterator[prom.Metric]:
        for family in self._registry.collect():
            family.samples = [s._replace(labels=s.labels | self._identity) for s in family.samples]
            yield family

    def render(self) -> bytes:
        return prom.generate_latest(self)


def _zeroed(collector: _Collector, metric: Metric) -> _Collector:
    """Export every series from the start: one that first appears above zero loses that increase."""
    if metric.labels:
        for values in product(*metric.labels.values()):
            collector.labels(*values)
    return collector

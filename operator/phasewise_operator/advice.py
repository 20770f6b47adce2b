"""The scaler's own metrics, for every service that it sizes."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from phasewise_operator.status import Status
from phasewise_wire import metrics
from phasewise_wire.roles import POOLS

_LABELS = [metrics.IDENTITY_LABELS["namespace"], metrics.IDENTITY_LABELS["service"], "pool"]


class AdviceExporter:
    def __init__(self, services: Callable[[], Iterable[tuple[str, str, Status]]]) -> None:
        """`services` gives the namespace, name and status of each."""
        self._services = services

    def collect(self) -> Iterator[GaugeMetricFamily]:
        recommended, desired = (
            GaugeMetricFamily(each.name, each.help, labels=_LABELS)
            for each in (metrics.RECOMMENDED, metrics.DESIRED)
        )
        for namespace, name, status in self._services():
            for role in POOLS:
                if (pool := status.pool(role)) and pool.recommended_replicas is not None:
                    recommended.add_metric([namespace, name, role], pool.recommended_replicas)
                    desired.add_metric([namespace, name, role], pool.desired_replicas)
        yield from (recommended, desired)

    def render(self) -> bytes:
        return generate_latest(self)

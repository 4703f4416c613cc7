"""What Prometheus reads. No label holds a value of a row."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardfit.serving.endpoint.backlog import Backlog
from shardfit.serving.endpoint.follower import Follower

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics(Collector):
    """The endpoint's counters, and the gauges that are worked out when /metrics is read."""

    def __init__(self, follower: Follower, backlog: Backlog) -> None:
        """Register the counters in a registry of their own, with this object as the collector of the gauges."""
        self._follower = follower
        self._backlog = backlog
        self._registry = CollectorRegistry()
        self._seconds = Histogram(
            "shardfit_request_seconds",
            "Time to answer /predict.",
            ["status"],
            buckets=_SECONDS,
            registry=self._registry,
        )
        self._rows = Counter("shardfit_rows", "Rows that were predicted.", registry=self._registry)
        self._batches = Histogram(
            "shardfit_batch_requests", "Requests in a batch.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=self._registry
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def count_request(self, status: int, seconds: float) -> None:
        self._seconds.labels(status).observe(seconds)

    def count_batch(self, requests: int, rows: int) -> None:
        self._batches.observe(requests)
        self._rows.inc(rows)

    def page(self) -> bytes:
        """Render all metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges when Prometheus reads them: staleness, open requests, the version and input drift."""
        served = self._follower.served
        is_stale = bool(self._follower.problem)
        yield GaugeMetricFamily("shardfit_model_stale", "1 if the champion cannot be found or loaded.", int(is_stale))
        yield GaugeMetricFamily("shardfit_open_requests", "Requests that await an answer.", self._backlog.requests)
        if served is None:
            return
        version = GaugeMetricFamily("shardfit_model_version", "The version served, or 0 for none.", labels=["model"])
        version.add_metric([served.name], served.version or 0)
        by_column = ["task", "column"]
        rows = GaugeMetricFamily("shardfit_input_rows", "Recent rows that drift is measured on.", labels=["task"])
        shift = GaugeMetricFamily("shardfit_input_drift", "Distance from the training data, 0 to 1.", labels=by_column)
        broken = GaugeMetricFamily("shardfit_input_broken", "1 if a data check fails.", labels=by_column)
        for task, recent in served.recent.items():
            rows.add_metric([task], len(recent))
            for each in recent.drift():
                broken.add_metric([task, each.column], each.is_broken)
                if each.shift is not None:
                    shift.add_metric([task, each.column], each.shift)
        yield from (version, rows, shift, broken)

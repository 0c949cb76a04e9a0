"""What /metrics reports."""

from collections.abc import Callable, Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from engine.server.library import Library

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class Metrics(Collector):
    """The engine's figures are read when they are asked for, so a token costs nothing here."""

    def __init__(self, library: Library, open_requests: Callable[[], int]) -> None:
        self._library = library
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self.requests = Counter(
            "windlass_http_requests",
            "Requests to a model, by how they ended. 499 is a client that left.",
            ("route", "status"),
            registry=registry,
        )
        self.first_token, self.duration = (
            Histogram(f"windlass_{name}_seconds", about, buckets=_SECONDS, registry=registry)
            for name, about in (
                ("time_to_first_token", "From a request's arrival to its first token."),
                ("request_duration", "From a request's arrival to its last token."),
            )
        )
        places = Gauge("windlass_queue_places", "Places of --max-queue in use.", registry=registry)
        places.set_function(open_requests)

    def collect(self) -> Iterator[Metric]:
        ready = self._library.state == "ready"
        yield GaugeMetricFamily("windlass_ready", "Whether a model is loaded.", ready)
        if resident := self._library.resident:
            figures = asdict(resident.engine.statistics())
            for name, value in figures.pop("totals").items():
                yield CounterMetricFamily(f"windlass_{name}", _about(name), value)
            for name, value in figures.items():
                if isinstance(value, int | float):
                    yield GaugeMetricFamily(f"windlass_{name}", _about(name), value)


def _about(name: str) -> str:
    return f"The engine's {name.replace('_', ' ')}."

"""A run's status as Prometheus metrics."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from evtrain.monitor.status import RunStatus

_GAUGES = {
    "step": "Optimizer updates completed.",
    "iter": "Training batches completed.",
    "epoch": "The index of the current epoch.",
    "total_steps": "The step at which the fit will end.",
    "steps_per_second": "The recent pace.",
    "seconds_left": "At the recent pace.",
}
_BY_SUBSCRIBER = {
    "lag": (GaugeMetricFamily, "Events that wait in a subscriber's mailbox."),
    "delivered": (CounterMetricFamily, "Events that a subscriber has handled."),
    "failed": (CounterMetricFamily, "Events on which a subscriber raised."),
    "dropped": (CounterMetricFamily, "Events that a subscriber missed."),
}


def _family(kind: Any, name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    # Users' names are label values, which the library escapes. They never name a metric.
    family = kind(f"evtrain_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family  # type: ignore[no-any-return]


class Exposition:
    def __init__(self, status: RunStatus) -> None:
        self._status = status

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        status, gauge = self._status, GaugeMetricFamily
        for name, meaning in _GAUGES.items():
            if (value := getattr(status, name)) is not None:
                yield gauge(f"evtrain_{name}", meaning, value)
        yield _family(gauge, "status", "1 for the run's status.", "status", {status.status: 1})
        yield _family(gauge, "metric", "The latest value of each metric.", "name", status.metrics)
        for name, (kind, meaning) in _BY_SUBSCRIBER.items():
            values = {key: stats[name] for key, stats in (status.subscribers or {}).items()}
            yield _family(kind, f"subscriber_{name}", meaning, "subscriber", values)

"""Prometheus metrics. With several workers, the counters are shared through PROMETHEUS_MULTIPROC_DIR."""

import os
from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric

from tuner.api.catalog import Catalog


class Metrics:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._counters = CollectorRegistry()
        requests = Counter(
            "tuner_requests", "Requests answered.", ["route", "status"], registry=self._counters
        )
        lookups = Counter(
            "tuner_lookups", "Choices made, by their source.", ["source"], registry=self._counters
        )
        self.requests, self.lookups = cache(requests.labels), cache(lookups.labels)

    def collect(self) -> Iterator[Metric]:
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            yield from multiprocess.MultiProcessCollector(None).collect()
        else:
            yield from self._counters.collect()
        snapshot = self._catalog.view.snapshot
        yield GaugeMetricFamily("tuner_revision", "The revision being served.", snapshot.revision)
        yield GaugeMetricFamily("tuner_winners", "Standing winners.", len(snapshot))
        yield GaugeMetricFamily("tuner_database_up", "Whether the database answers.", self._catalog.reachable)

    def text(self) -> bytes:
        return generate_latest(self)  # type: ignore[arg-type, unused-ignore]

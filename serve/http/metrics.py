"""What Prometheus is told. Counters add up over workers; gauges are those of the one that answers."""

import math
import os
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from bigfair.serve.http.worker import PROBLEMS, Worker
from bigfair.serve.state.served import ServedModel
from bigfair.serve.state.watcher import RunningExperiment
from bigfair.signals.live.hourly import BUCKETS
from bigfair.store.production import CANDIDATE, CONTROL

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._counted = own = CollectorRegistry()
        self.latency = Histogram(
            "bigfair_request_seconds",
            "From a request's arrival to its answer.",
            ["route", "status"],
            buckets=_SECONDS,
            registry=own,
        )
        readers = Counter(
            "bigfair_recommend_requests",
            "Answered, by the history's length.",
            ["bucket"],
            registry=own,
        )
        self.cold_requests = readers.labels("cold")
        self.heavy_requests = readers.labels("heavy")
        self.arm_requests = Counter(
            "bigfair_arm_requests", "Answered in an experiment, by arm.", ["arm"], registry=own
        )
        self.unknown_ids = Counter(
            "bigfair_unknown_ids", "Clicks and candidates that have no article.", registry=own
        )
        self.histories_missed = Counter(
            "bigfair_histories_missed",
            "Readers who got a newcomer's answer, as the store was away.",
            registry=own,
        )
        self.events = Counter(
            "bigfair_events", "Taken, or why they were left out.", ["outcome"], registry=own
        )
        if SHARED_FOLDER_VARIABLE in os.environ:
            self._counted = CollectorRegistry()
            MultiProcessCollector(self._counted)

    def collect(self) -> Iterator[Metric]:
        yield from (counted := list(self._counted.collect()))
        model = self._worker.control.answering
        gauges = {
            "cold_share": ("Of all requests so far.", _cold_share(counted)),
            "counts_age_seconds": ("Since the newest event, to a minute.", model.counts_age()),
            "articles": ("Those that can be recommended.", model.recommender.count_news()),
        }
        for name, is_so in self._worker.problems().items():
            gauges[name] = f"1 while this is so: {PROBLEMS[name]}", is_so
        totals = model.recommender.counter.observed.hourly.at()
        for name, counts in zip(("views", "clicks"), totals.T.tolist(), strict=True):
            meaning = "All that the state has had, so the same on every replica."
            family = CounterMetricFamily(f"bigfair_{name}", meaning, labels=["bucket"])
            for bucket, count in zip(BUCKETS.values(), counts, strict=True):
                family.add_metric([bucket], count)
            yield family
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"bigfair_{name}", meaning, value)
        yield InfoMetricFamily("bigfair_model", "What answers.", {"id": model.identity})
        if running := self._worker.watcher.experiment:
            yield from _experiment_metrics(running, model)


def _experiment_metrics(running: RunningExperiment, control: ServedModel) -> Iterator[Metric]:
    plan, candidate = running.plan, running.candidate.answering
    names = {"id": plan.id, CONTROL: control.identity, CANDIDATE: candidate.identity}
    yield InfoMetricFamily("bigfair_experiment", "Its id and its two models.", names)
    yield GaugeMetricFamily("bigfair_candidate_share", "Of readers, as planned.", plan.share)
    articles = candidate.recommender.count_news()
    yield GaugeMetricFamily("bigfair_candidate_articles", "As `articles`, for it.", articles)


def _cold_share(metrics: list[Metric]) -> float:
    samples = (sample for metric in metrics for sample in metric.samples)
    counts = {
        each.labels["bucket"]: each.value
        for each in samples
        if each.name == "bigfair_recommend_requests_total"
    }
    return counts["cold"] / total if (total := sum(counts.values())) else math.nan

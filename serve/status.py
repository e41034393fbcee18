"""Whether it is working today: Prometheus's metrics, and the editors' page at `GET /`.

Counters add up over workers. Gauges are those of the worker that answers."""

import math
import os
import shlex
from collections.abc import Iterator
from functools import partial

import numpy as np
from jinja2 import Environment, PackageLoader
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from bigfair.core.ragged import Array
from bigfair.events.times import time_at
from bigfair.recommend.lists import Lister
from bigfair.recommend.request import Request
from bigfair.serve.options import TOKEN_VARIABLE, token
from bigfair.serve.worker import PROBLEMS, Worker
from bigfair.signals.live.events import BUCKETS, EARLIER_DAYS, HourlyCounts
from bigfair.signals.totals import MICROSECONDS_PER_HOUR
from bigfair.store.model import MODEL_FILE
from bigfair.store.production import CANDIDATE, CONTROL

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

_PAGES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
_MOST_BLOCKS_SHOWN = 50
_WELL_CLICKED, _WELL_KNOWN = 1.2, 8  # a story's factor, and the expected clicks behind it


class Metrics(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._counted = CollectorRegistry()
        self.latency = Histogram(
            "bigfair_request_seconds",
            "From a request's arrival to its answer.",
            ["route", "status"],
            buckets=_SECONDS,
            registry=self._counted,
        )
        counter = partial(Counter, namespace="bigfair", registry=self._counted)
        readers = counter("recommend_requests", "Answered, by the history's length.", ["bucket"])
        self.cold_requests = readers.labels("cold")
        self.heavy_requests = readers.labels("heavy")
        self.arm_requests = counter("arm_requests", "Answered in an experiment, by arm.", ["arm"])
        self.unknown_ids = counter("unknown_ids", "Clicks and candidates that have no article.")
        self.histories_missed = counter(
            "histories_missed", "Readers who got a newcomer's answer, as the store was away."
        )
        self.events = counter("events", "Taken, or why they were left out.", ["outcome"])
        if SHARED_FOLDER_VARIABLE in os.environ:
            self._counted = CollectorRegistry()
            MultiProcessCollector(self._counted)

    def collect(self) -> Iterator[Metric]:
        yield from (counted := list(self._counted.collect()))
        model = self._worker.replica.answering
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
        yield InfoMetricFamily("bigfair_model", "What answers.", {"id": model.identity})
        if running := self._worker.experiment:
            plan, candidate = running.plan, running.candidate.answering
            names = {"id": plan.id, CONTROL: model.identity, CANDIDATE: candidate.identity}
            yield InfoMetricFamily("bigfair_experiment", "Its id and its two models.", names)
            articles = candidate.recommender.count_news()
            gauges["candidate_share"] = "Of readers, as planned.", plan.share
            gauges["candidate_articles"] = "As `articles`, for it.", articles
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"bigfair_{name}", meaning, value)


def _cold_share(metrics: list[Metric]) -> float:
    samples = (sample for metric in metrics for sample in metric.samples)
    requests = (each for each in samples if each.name == "bigfair_recommend_requests_total")
    counts = {each.labels["bucket"]: each.value for each in requests}
    return counts["cold"] / total if (total := sum(counts.values())) else math.nan


def editors_page(worker: Worker, address: str) -> str:
    model = worker.replica.answering
    recommender, record = model.recommender, model.folder.record
    lister, now = recommender.lister_at(None)
    catalogue = lister.catalogue
    [ranking] = recommender.rank([Request(variety=worker.options.variety)], lister, now)
    pins = sorted((pin for pin in catalogue.pins if now < pin.until), key=lambda pin: pin.place)
    rows = catalogue.find(each.news_id for each in ranking)
    reasons = _reasons(lister, rows, {pin.news_id for pin in pins}, now)
    hours = list(_hours(recommender.counter.observed.hourly, now // MICROSECONDS_PER_HOUR))
    total = sum((counts for _, counts in hours), np.zeros((2, len(BUCKETS), 2), int))
    exported = model.folder.location.listing(recursive=False).get(MODEL_FILE)
    blocked = [each for each in map(catalogue.article, sorted(catalogue.blocked)) if each]
    return _PAGES.get_template("editors.html.jinja").render(
        now=time_at(now),
        problems=[PROBLEMS[name] for name, is_so in worker.problems().items() if is_so],
        buckets=list(BUCKETS.values())[: 3 if total[:, 2].any() else 2],
        hours=[("Last 24 hours", total), *hours] if hours else [],
        earlier_days=EARLIER_DAYS,
        stories=zip(ranking, reasons, strict=True),
        pins=[
            (pin, catalogue.article(pin.news_id), pin.until < math.inf and time_at(int(pin.until)))
            for pin in pins
        ],
        blocked=blocked[:_MOST_BLOCKS_SHOWN],
        more_blocked=len(blocked[_MOST_BLOCKS_SHOWN:]),
        record=record,
        exported=exported and _ago(now - exported.mtime_ns / 1_000),
        articles=recommender.count_news(),
        experiment=worker.experiment,
        counts_as_of=ranking.counts_as_of,
        address=shlex.quote(f"{address}recommend"),
        token_variable=TOKEN_VARIABLE if token() else None,
    )


def _hours(hourly: HourlyCounts, now: int) -> Iterator[tuple[str, Array]]:
    """The latest first, each with its own counts and those of that hour on earlier days."""
    for hour in range(now, now - 24, -1):
        own, *earlier = (hourly.at(hour - 24 * days) for days in range(1 + EARLIER_DAYS))
        if (counts := np.array([own, sum(earlier)])).any():
            yield f"{hour % 24:02}:00", counts


def _reasons(lister: Lister, rows: Array, pinned: set[str], now: int) -> Iterator[str]:
    columns, most_read = lister.catalogue.columns, lister.scoring.pool.most_read
    follows_the_site = lister.front_page.share_of_elsewhere() > 1 / 2
    for row, clicks, expected in zip(
        rows, *lister.scoring.rates.of_stories(columns.keys[rows]), strict=True
    ):
        age = now - columns.published[row]
        subject = "It" if math.isnan(age) else f"It appeared {_ago(age)}, and"
        if columns.ids[row] in pinned:
            yield "An editor pinned it."
        elif clicks > _WELL_CLICKED * expected:
            yield f"{subject} is clicked {clicks / expected:.1f} times as often as others of its age."
        elif follows_the_site and row in most_read:
            yield f"{subject} is number {1 + np.argmax(most_read == row)} in what readers see and click."
        elif expected < _WELL_KNOWN:
            yield f"{subject} is being tried out, as few readers have seen it yet."
        else:
            yield f"{subject} is among the likeliest to be clicked at that age."


def _ago(microseconds: float) -> str:
    minutes = max(microseconds, 0) / 60e6
    if minutes < 2:
        return "just now"
    unit, length = (
        ("minutes", 1) if minutes < 120 else ("hours", 60) if minutes < 2880 else ("days", 1440)
    )
    return f"{minutes // length:,.0f} {unit} ago"

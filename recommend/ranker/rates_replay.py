"""A dataset's impressions, heard in order of time as a live service would have heard them."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.hashing import hash_text, key_of
from bigfair.core.ragged import Ragged
from bigfair.recommend.ranker.pool import ArticleIndex
from bigfair.signals.live.events import is_own_list
from bigfair.signals.live.limits import LoggedOutClicks, Sighting
from bigfair.signals.live.rates import ClickRates, View, category_key
from bigfair.signals.totals import MICROSECONDS_PER_HOUR
from bigfair.store import Dataset
from bigfair.store.manifest import Part, by_day
from bigfair.store.scores import row_groups

DAYS_BEFORE = 3
MOST_IMPRESSIONS = 100_000  # A larger log gives those of a sample of its readers.

_COLUMNS = ["impression_id", "user_id", "time", "history", "candidates", "labels"]


class Shown(NamedTuple):
    """An impression. Articles are news indexes, but for the page."""

    impression_id: str
    user_id: str | None
    time: int  # in microseconds
    history: list[int]
    candidates: list[int]
    labels: list[int]
    positions: list[int]
    page: str | None
    split: str

    @property
    def reader(self) -> int | None:
        return None if self.user_id is None else key_of(self.user_id)

    @property
    def is_ours(self) -> bool:
        return is_own_list(self.impression_id)


class RatesReplay:
    def __init__(self, dataset: Dataset, first_day: int, last_day: int) -> None:
        """It begins a few days before `first_day`. In a log of clicks only it hears nothing."""
        self.dataset, self.index = dataset, ArticleIndex.as_it_was(dataset)
        categories = dataset.read_news(["category"])["category"].to_pylist()
        self._categories = list(map(category_key, categories))
        self._parts = [
            part
            for part in dataset.manifest.parts
            if first_day - DAYS_BEFORE <= part.day_number <= last_day
            and part.shown
            and not dataset.manifest.is_sampled
        ]
        self.rates, self._logged_out = ClickRates(), LoggedOutClicks()
        self._waiting = self.impressions()
        self._next = next(self._waiting, None)

    def impressions(self) -> Iterator[Shown]:
        one_in = math.ceil(sum(part.impressions.rows for part in self._parts) / MOST_IMPRESSIONS)
        for parts in by_day(self._parts).values():
            yield from sorted(self._of_day(parts, one_in), key=self._heard_at)

    def hear_until(self, now: float) -> ClickRates:
        while (shown := self._next) and self._heard_at(shown) < now:
            views, reader = list(self._views(shown)), shown.reader
            sightings = [Sighting(v.key, shown.time, reader is None, v.is_click) for v in views]
            admitted = itertools.compress(views, self._logged_out.admitted(sightings))
            self.rates.hear((reader, view) for view in admitted)
            self._next = next(self._waiting, None)
        return self.rates

    def _heard_at(self, shown: Shown) -> int:
        """Others' logs may date a click by its impression, so theirs wait for the delay."""
        popularity = None if shown.is_ours else self.dataset.manifest.popularity
        return shown.time + (popularity.delay_seconds * 10**6 if popularity else 0)

    def _views(self, shown: Shown) -> Iterator[View]:
        hours = (shown.time - self.index.published[shown.candidates]) / MICROSECONDS_PER_HOUR
        keys, is_ours = self.index.keys[shown.candidates].tolist(), shown.is_ours
        columns = shown.candidates, keys, hours.tolist(), shown.positions, shown.labels
        for news, key, age, position, label in zip(*columns, strict=True):
            yield View(key, self._categories[news], age, position, is_ours, True, bool(label))

    def _of_day(self, parts: list[Part], one_in: int) -> Iterator[Shown]:
        for group in row_groups(self.dataset.location, parts):
            table = group.read(_COLUMNS).select(_COLUMNS)
            shown, pages = Ragged.from_arrow(table["candidates"]), group.pages()
            positions = group.positions() or Ragged(np.zeros_like(shown.values), shown.lengths)
            readers = pc.coalesce(table["user_id"], table["impression_id"])
            is_labelled = Ragged.from_arrow(table["labels"]).lengths > 0
            table = (
                table.set_column(_COLUMNS.index("time"), "time", table["time"].cast(pa.int64()))
                .append_column("positions", positions.to_arrow())
                .append_column("page", pa.nulls(len(table)) if pages is None else pages)
                .filter(is_labelled & (hash_text(readers) % np.uint64(one_in) == 0))
            )
            for row in zip(*table.to_pydict().values(), strict=True):
                yield Shown._make([*row, group.part.split])

"""`score --front-page`: a sample of a split's clicks, replayed through the code that serves."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from bigfair.core.console import Meter
from bigfair.core.hashing import key_of
from bigfair.core.ragged import Array
from bigfair.model.kernels import use_kernels_for
from bigfair.model.scorer import Scorer
from bigfair.recommend.catalogue import Catalogue, Columns
from bigfair.recommend.lists import Lister
from bigfair.recommend.model import RankingModel
from bigfair.recommend.ranker.columns import audiences_of
from bigfair.recommend.ranker.pool import ArticleIndex
from bigfair.recommend.replay import RatesReplay
from bigfair.recommend.request import Request
from bigfair.recommend.scoring import ReaderState, Scoring
from bigfair.signals.live.moments import MostRead, moments_of
from bigfair.signals.totals import (
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_MINUTE,
)
from bigfair.store import Dataset
from bigfair.store.model import StoredFrontPage
from bigfair.store.run import IdMap, Run
from bigfair.store.tables import FRONT_PAGE_PLACES, FRONT_PAGES
from bigfair.train.scoring.vector_scorer import VectorScorer

REPLAYED_CLICKS = 10_000

_AS_THEY_ARE = ("impression_id", "user_id", "history_length", "clicked")


class FrontPageReplay:
    def __init__(self, run: Run, dataset: Dataset, split: str) -> None:
        dataset.require_labels(split)
        dataset.require_popularity()
        self._run, self._dataset, self._split = run, dataset, split
        self._article_index = ArticleIndex.as_it_was(dataset)
        self._news = dataset.read_news(["news_id", "title", "category"]).to_pandas()

    def articles(self) -> Array:
        """Those that exist by the split's end."""
        last_day = max(part.day_number for part in self._dataset.parts(self._split))
        return np.flatnonzero(
            self._article_index.available_from < (last_day + 1) * MICROSECONDS_PER_DAY
        )

    def store(self, step: int, scorer: VectorScorer, encoded: Array) -> None:
        """`scorer` has the vectors of the news indexes `encoded`."""
        user, mix = copy.deepcopy((scorer.network.user, scorer.network.popularity))
        use_kernels_for(torch.device("cpu"), user.cpu())
        vectors, users = scorer.on_host[0], IdMap.of(self._run, "users")
        ranker = self._run.ranker(step)
        model = RankingModel(Scorer(user, mix and mix.cpu()), users, vectors.shape[1], ranker)
        news, published = self._news.iloc[encoded], self._article_index.published[encoded]
        ids, titles, categories = (news[name].tolist() for name in ("news_id", "title", "category"))
        columns = Columns.of(
            ids, titles, categories, published, np.zeros(len(ids), bool), vectors, model
        )
        columns = columns._replace(available_from=self._article_index.available_from[encoded])
        rows = list(self._replayed(model, Catalogue(columns), encoded))
        stored = self._run.front_pages(self._dataset.identity(self._split), step)
        stored.complete([stored.add(pa.Table.from_pylist(rows, FRONT_PAGES), FRONT_PAGES)], None)

    def _replayed(
        self, model: RankingModel, catalogue: Catalogue, encoded: Array
    ) -> Iterator[dict[str, Any]]:
        article_index, ids = self._article_index, self._news["news_id"].to_numpy()
        choice = Request(top=FRONT_PAGE_PLACES)
        most_read, lister = MostRead(self._dataset), None
        clicks = sum(part.clicks for part in self._dataset.parts(self._split))
        moments = moments_of(
            self._dataset, self._split, REPLAYED_CLICKS, audiences_of(model.vocabulary)
        )
        days = [part.day_number for part in self._dataset.parts(self._split)]
        replay = RatesReplay(self._dataset, min(days), max(days))
        with Meter("Replaying the front page, click", min(clicks, REPLAYED_CLICKS)) as meter:
            for done, moment in enumerate(moments, 1):
                rates = replay.hear_until(moment.now)
                if not lister or lister.counts is not moment.counts:
                    lister = Lister(
                        Scoring(model, catalogue, moment.counts, rates), StoredFrontPage()
                    )
                history, now = ids[moment.history].tolist(), moment.now
                seen = rates.seen_by(key_of(moment.user_id) if moment.user_id else None)
                reader = ReaderState(
                    history, moment.user_id, moment.visit, moment.page, moment.context, seen
                )
                [ranking] = lister.rank([(reader, choice)], now)
                is_allowed = article_index.available_from <= now
                is_allowed[moment.history] = False
                lists = {
                    "listed": encoded[catalogue.find(each.news_id for each in ranking)],
                    "most_read": most_read.at(
                        now // MICROSECONDS_PER_MINUTE, is_allowed, FRONT_PAGE_PLACES
                    ),
                }
                pool = lister.pool_of(reader, choice, now)
                yield {
                    **{name: getattr(moment, name) for name in _AS_THEY_ARE},
                    "time": now,
                    "in_pool": moment.clicked in encoded[pool],
                    "on_article": moment.page is not None,
                    **lists,
                    **{
                        f"{name}_ages": (
                            (now - article_index.published[news]) / MICROSECONDS_PER_HOUR
                        ).tolist()
                        for name, news in lists.items()
                    },
                }
                meter.update(min(done, REPLAYED_CLICKS))

"""The score of a story on a front page: the logarithm of its chance of a click.

That chance is learned from our own lists, so at first there is none to learn from. Until there is,
the page follows what is shown and read *elsewhere* on the site, as the ranker's trees predict it.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bigfair.core.process import lazy
from bigfair.core.ragged import Array
from bigfair.recommend.ranker.blend import INTEREST, Evidence
from bigfair.recommend.ranker.pool import NEAREST, Filter, distinct, first_of
from bigfair.recommend.scoring import ReaderBatch, Scoring
from bigfair.recommend.taste import Stories, directions_of, liking, mean_of
from bigfair.signals.definitions import CONTEXT, HEAT, LANGUAGE_MODEL, POPULARITY, TASTE, VISIT
from bigfair.signals.live.rates import were_ours
from bigfair.signals.totals import MICROSECONDS_PER_HOUR, MICROSECONDS_PER_MINUTE
from bigfair.store.model import StoredFrontPage
from bigfair.store.run import Weights

Terms = dict[str, Array]

AGE, STORY, LIKING, LIKE_THE_PAGE, SKIPPED = "age", "story", "liking", "like the page", "skipped"
# The terms that training weighs anew, with what they weigh without it.
UNTRAINED: Weights = {AGE: 1, STORY: 1, LIKING: 1, LIKE_THE_PAGE: 1, SKIPPED: 0, INTEREST: 0}
TRIAL, BEYOND_DOUBT = "trial", "beyond doubt"

_GROUPS = {LIKING: TASTE, LIKE_THE_PAGE: CONTEXT, SKIPPED: VISIT, INTEREST: LANGUAGE_MODEL}
_ELSEWHERE_WITHOUT_TREES: Weights = {HEAT: 1, INTEREST: 0.5}
_SKIPS_TO_HALVE, _NEGLIGIBLE = 250, 0.02
# The trees' counts are late. So a story moves at once if its rate is surely this far from usual.
_FAR, _WEIGHT_BEYOND_DOUBT = np.log(2), 4

_SHORTLIST = 500  # of the newest, and of the most read
_PROMISING, _PROMISING_AT_FIRST = 150, 20
_USUAL_FARE, _TO_CENTRE_BY = 32, 2_000
_LEAST_SEEN = 0.01  # expected clicks, since they divide


class Live(NamedTuple):
    """The most read and the newest stories."""

    minute: int
    rows: Array
    vectors: Array


class FrontPage:
    """Each batch is of one reader. Times are in microseconds."""

    def __init__(self, scoring: Scoring, learned: StoredFrontPage) -> None:
        self._scoring, self._catalogue, self._rates = scoring, scoring.catalogue, scoring.rates
        self._learned, self._trees = learned, scoring.model.pool_ranker
        self._live: Live | None = None

    def share_of_elsewhere(self) -> float:
        share: float = 0.5 ** (self._rates.own_skips / _SKIPS_TO_HALVE)
        return share if share > _NEGLIGIBLE else 0

    def live_at(self, now: int) -> Live:
        minute = now // MICROSECONDS_PER_MINUTE
        if not (live := self._live) or live.minute != minute:
            rows = self._scoring.pool.live(now)
            live = self._live = Live(minute, rows, self._catalogue.columns.vectors[rows])
        return live

    def pool(
        self, batch: ReaderBatch, passing: Filter, at_least: int, also: Iterable[int] = ()
    ) -> tuple[Array, Terms]:
        """The rows to score, and those of their terms that are the same for everyone."""
        now = batch.now
        live = self.live_at(batch.now)
        share = self.share_of_elsewhere()
        [user] = self._scoring.model.scorer.user_vectors(batch.encoded).numpy()
        nearest = first_of(NEAREST, live.rows[np.argsort(-(live.vectors @ user))], passing)
        sure = self._elsewhere().pool.draw(now, passing, nearest) if share else nearest
        pool = self._scoring.pool
        sure = np.append(pool.filled(sure, now, passing, at_least), np.fromiter(also, np.int64))
        # The newest, the most read and the latest clicked compete for the other places.
        size, wanted = (0, _PROMISING_AT_FIRST) if share == 1 else (_SHORTLIST, _PROMISING)
        clicked = self._catalogue.rows_of_keys(np.array(self._rates.latest_clicks.copy(), np.int64))
        others = distinct(pool.index.published_by(now)[:size], pool.most_read[:size], clicked)
        rows = np.append(sure, passing(others))
        shared = self._for_everyone(rows, now)
        promise = (shared[AGE] + shared[STORY] + shared[TRIAL])[len(sure) :]
        promising = len(sure) + (-promise).argsort(kind="stable")[:wanted]
        kept = np.append(np.arange(len(sure)), promising)
        kept = kept[np.sort(np.unique(rows[kept], return_index=True)[1])]
        return rows[kept], {name: term[kept] for name, term in shared.items()}

    def scores(self, batch: ReaderBatch, rows: Array, shared: Terms | None = None) -> Array:
        weights, of_trees = self._weights()
        terms = self.terms(weights, batch, rows, shared)
        scores = sum(weights[name] * term for name, term in terms.items())
        if of_trees and self._trees:
            scores += of_trees * self._trees.scores(self._evidence(batch, rows))
        return np.asarray(scores, np.float32)

    def explained(self, batch: ReaderBatch, rows: Array) -> tuple[Terms, Array]:
        """What each group of signals adds to the scores, and the row of each one's closest click."""
        (weights, of_trees) = self._weights()
        evidence = self._evidence(batch, rows)
        groups = {}
        if of_trees and self._trees:
            shares = self._trees.by_group(evidence, np.arange(len(rows)))
            groups = {group: of_trees * share for group, share in shares.items()}
        for name, term in self.terms(weights, batch, rows).items():
            group = _GROUPS.get(name, POPULARITY)
            groups[group] = groups.get(group, 0) + weights[name] * term
        return dict(sorted(groups.items())), evidence.likeness.closest_click

    def terms(
        self, names: Iterable[str], batch: ReaderBatch, rows: Array, shared: Terms | None = None
    ) -> Terms:
        shared = shared or self._for_everyone(rows, batch.now)
        return {n: shared[n] if n in shared else self._term(n, batch, rows) for n in names}

    def _term(self, name: str, batch: ReaderBatch, rows: Array) -> Array:
        [reader], keys = batch.readers, self._catalogue.columns.keys[rows]
        if name == LIKING:
            return np.log(self._liking(batch, rows))
        if name == INTEREST:
            return self._scoring.interest(batch, rows)
        if name == HEAT:
            return self._elsewhere().pool.signals(rows, batch.now)[HEAT].astype(float)
        if name == SKIPPED:
            return np.asarray(np.log1p((keys[:, None] == reader.seen["key"]).sum(1)))
        if not len(page := self._catalogue.known_rows(filter(None, [reader.page]))):
            return np.zeros(len(rows))
        like_the_page: Array = self._stories(rows).directions @ self._stories(page).directions[0]
        return like_the_page

    def _weights(self) -> tuple[Weights, float]:
        """Those of the terms, and that of the trees."""
        share = self.share_of_elsewhere()
        weights = (self._learned.weights or UNTRAINED) | {TRIAL: 1}
        if self._trees:
            weights = {name: (1 - share) * weight for name, weight in weights.items()}
        else:
            more = _ELSEWHERE_WITHOUT_TREES.items()
            weights |= {name: weights.get(name, 0) + share * weight for name, weight in more}
        weights[BEYOND_DOUBT] = share * _WEIGHT_BEYOND_DOUBT
        return {name: weight for name, weight in weights.items() if weight}, share

    def _for_everyone(self, rows: Array, now: int) -> Terms:
        columns, index, clock = self._catalogue.columns, self._catalogue.article_index, now
        if as_of := self._scoring.as_of:  # Ages stand still with old counts, until a story comes.
            clock = np.nanmax([as_of, *index.published[index.published_by(now)[:1]]])
        hours = (clock - columns.published[rows]) / MICROSECONDS_PER_HOUR
        clicks, expected = self._rates.of_stories(columns.keys[rows])
        story, doubt = np.log(clicks / expected), 1 / np.sqrt(clicks)
        return {
            AGE: np.log(self._rates.by_age(hours.clip(0))),
            STORY: story,
            TRIAL: np.log1p(doubt / 2),  # Half a standard deviation: a trial teaches us something.
            BEYOND_DOUBT: np.sign(story) * (np.abs(story) - doubt - _FAR).clip(0),
        }

    def _liking(self, batch: ReaderBatch, rows: Array) -> Array:
        """A click whose view was not heard of counts against the site's usual fare."""
        [reader], [history], index = batch.readers, batch.histories, self._catalogue.article_index
        met = index.find(reader.seen["key"])
        seen, met = reader.seen[met >= 0], met[met >= 0]
        unheard = np.setdiff1d(history, met[seen["clicked"]])
        usual = index.published_by(batch.now)[: _USUAL_FARE if len(unheard) else 0]
        evidence = [
            (met, seen["clicked"], seen["expected"]),
            (unheard, np.ones(len(unheard)), np.zeros(len(unheard))),
            (usual, np.zeros(len(usual)), np.full(len(usual), len(unheard) / max(len(usual), 1))),
        ]
        all_rows, *sums = map(np.concatenate, zip(*evidence, strict=True))
        if not len(all_rows):
            return np.ones(len(rows))
        known, which = np.unique(all_rows, return_inverse=True)
        clicks, expected = (np.bincount(which, each) for each in sums)
        return liking(self._stories(rows), self._stories(known), clicks, expected.clip(_LEAST_SEEN))

    def _stories(self, rows: Array) -> Stories:
        columns = self._catalogue.columns
        directions = directions_of(columns.vectors[rows], self._centre, self._learned.subjects)
        return Stories(directions, columns.category_keys[rows])

    @lazy
    def _centre(self) -> Array:
        newest = self._catalogue.article_index.newest_first[:_TO_CENTRE_BY]
        return mean_of(self._catalogue.columns.vectors[newest])

    def _evidence(self, batch: ReaderBatch, rows: Array) -> Evidence:
        """To the trees, a story that the reader was shown today is one that will be shown again."""
        [reader] = batch.readers
        visit = reader.visit.without(reader.seen["key"][were_ours(reader.seen)])
        as_met_elsewhere = replace(batch, readers=[replace(reader, visit=visit)])
        return self._elsewhere().evidence(as_met_elsewhere, [rows], in_pool=True)

    def _elsewhere(self) -> Scoring:
        """Where a site reports clicks alone, they are all that there is to go by."""
        return self._without_our_lists if self._rates.own_skips else self._scoring

    @lazy
    def _without_our_lists(self) -> Scoring:
        return replace(self._scoring, counts=self._scoring.counts.elsewhere())

"""What signals are computed from. The ETL, the trainer and the service each fill these in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bigfair.core.process import lazy
from bigfair.core.ragged import Array, Ragged
from bigfair.signals.totals import CLICK, UNLABELLED_VIEW, VIEW

PAGE = "(page)"  # Among the contexts, beside the names of segments.
OWN_LIST_MARK = "r1."  # how the `request_id` of each of our lists begins
# In the place of a page's article:
NO_ARTICLE, UNKNOWN_ARTICLE, UNKNOWN_PAGE = -1, -2, -3

# An article that nobody has seen counts as one with this record, about MIND's mean click rate.
PRIOR_CLICKS, PRIOR_VIEWS = 1, 25
VISIT_MICROSECONDS = 30 * 60 * 10**6
_CLICKS_FOR_HALF_TRUST = 5


@dataclass(frozen=True)
class Counts:
    """Each property is [candidates, half-lives]."""

    sums: Array  # [candidates, kinds, half-lives]

    @property
    def clicks(self) -> Array:
        return self.sums[:, CLICK]

    @lazy
    def rates(self) -> Array:
        """Smoothed, and relative to an unseen article's."""
        rates: Array = (1 + self.clicks / PRIOR_CLICKS) / (1 + self.sums[:, VIEW] / PRIOR_VIEWS)
        return rates

    @lazy
    def exposures(self) -> Array:
        exposures: Array = 1 + (self.sums[:, VIEW] + self.sums[:, UNLABELLED_VIEW])
        return exposures


class OwnCounts(NamedTuple):
    """What each candidate's own reader has done with it, earlier on the same UTC day."""

    # These count at once, and are NaN for a reader who is not known.
    views: Array
    clicks: Array
    seconds_since_view: Array  # infinite if there was none
    # These are as late as everyone's, and are 0 for such a reader.
    reported_views: Array
    reported_clicks: Array


# The fields of `OwnCounts`, for an article that its reader has not met, and for an unknown reader.
NOT_MET, NOT_KNOWN = np.array([[0, 0, np.inf, 0, 0], [np.nan, np.nan, np.nan, 0, 0]], np.float32)


@dataclass(frozen=True)
class CountFeatures(Counts):
    """What events have told of some candidates, each at the moment of its impression."""

    age_hours: Array  # since the first view that is remembered; 0 if there is none
    own: OwnCounts
    within: Mapping[str, Counts] = field(default_factory=dict)  # by context


def on_this_kind_of_page(everywhere: Array, on_articles: Array, is_on_article: Array) -> Array:
    """The sums for each candidate's kind of page. Other pages' are the total less articles'."""
    elsewhere = np.maximum(everywhere - on_articles, 0)
    return np.where(is_on_article[:, None, None], on_articles, elsewhere)


@dataclass(frozen=True)
class Lists:
    """Some lists that are to be ranked. Articles are numbers, and each property is by candidate."""

    shown: Ragged
    history: Ragged  # as the model is fed it
    recent: Ragged  # the reader's clicks of the last half hour
    pages: Array
    hours: Array  # of the UTC day
    context: Mapping[str, Array]  # each segment's value as a number, or NaN
    counted: Mapping[str, Array]  # by candidate
    categories: Array  # by article, as a number or NaN

    def each(self, by_list: Array) -> Array:
        by_candidate: Array = by_list[self.shown.rows]
        return by_candidate

    def renumbered(self, numbers: Array) -> "Lists":
        """With each article's number looked up in `numbers`, for `Likeness` alone."""
        shown, history, recent = (
            Ragged(numbers[each.values], each.lengths)
            for each in (self.shown, self.history, self.recent)
        )
        pages = np.where(self.pages >= 0, numbers[self.pages.clip(0)], self.pages)
        return replace(self, shown=shown, history=history, recent=recent, pages=pages)

    @lazy
    def category(self) -> Array:
        category: Array = self.categories[self.shown.values]
        return category

    @property
    def on_article_page(self) -> Array:
        return self.each(np.where(self.pages == UNKNOWN_PAGE, np.nan, self.pages != NO_ARTICLE))

    @property
    def has_pages_category(self) -> Array:
        pages = np.full(len(self.pages), np.nan)
        pages[self.pages >= 0] = self.categories[self.pages[self.pages >= 0]]
        difference = self.category - self.each(pages)
        return np.where(np.isnan(difference), np.nan, difference == 0)

    @property
    def is_the_page(self) -> Array:
        pages = self.each(self.pages)
        return np.where(pages == UNKNOWN_PAGE, np.nan, pages == self.shown.values)

    def category_share(self, clicks: Ragged) -> Array:
        """Of each list's clicks: its history's, or its recent ones."""
        alike = self._matches(self.category, Ragged(self.categories[clicks.values], clicks.lengths))
        total = self.each(np.where(clicks.lengths, clicks.lengths, np.nan))
        return np.where(np.isnan(self.category), np.nan, alike / total)

    @property
    def is_in_history(self) -> Array:
        return self._matches(self.shown.values, self.history) > 0

    def _matches(self, of_candidates: Array, of_clicks: Ragged) -> Array:
        """How many clicks of each candidate's list have its value. NaNs sort last, apart."""
        clicks = np.sort(of_clicks.rows * 2.0**32 + of_clicks.values)
        wanted = self.shown.rows * 2.0**32 + of_candidates
        matches: Array = clicks.searchsorted(wanted, "right") - clicks.searchsorted(wanted)
        return matches


class Likeness:
    """Cosines between news vectors, by candidate. Each is 0 where there is nothing to compare."""

    def __init__(self, lists: Lists, vectors: Array, lengths: Array) -> None:
        """`vectors` and their `lengths` have a row for each article."""
        cosines = np.zeros((4, len(lists.shown.values)), np.float32)
        self.mean_to_history, self.most_to_history, self.mean_to_recent, self.to_page = cosines
        self.closest_click = np.full(len(lists.shown.values), NO_ARTICLE)
        self.trust = lists.each(trust_in(lists.history.lengths))
        by_list = zip(lists.shown, lists.history, lists.recent, lists.pages.tolist(), strict=True)
        start = 0
        for shown, history, recent, page in by_list:
            own, start = slice(start, start + len(shown)), start + len(shown)
            others = np.concatenate([history, recent, np.full(int(page >= 0), page)])
            alike = vectors[others] @ vectors[shown].T
            alike /= lengths[others, None] * lengths[shown]
            to_history, to_recent = alike[: len(history)], alike[len(history) :][: len(recent)]
            if len(history):
                self.mean_to_history[own] = to_history.mean(0)
                self.most_to_history[own] = to_history.max(0)
                self.closest_click[own] = history[to_history.argmax(0)]
            if len(recent):
                self.mean_to_recent[own] = to_recent.mean(0)
            if page >= 0:
                self.to_page[own] = alike[-1]


def trust_in(clicks: Array | int) -> Array:
    """How far to trust a history of so many clicks, from 0 toward 1."""
    return np.asarray(clicks / (clicks + _CLICKS_FOR_HALF_TRUST))


def lengths_of(vectors: Array) -> Array:
    """Never 0, so that they can divide."""
    lengths: Array = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-12)
    return lengths


class PoolFeatures(NamedTuple):
    """How some articles stand among all of the site's, just now."""

    shares: Counts  # of the site's clicks and views
    heat: Array  # the mean of those shares
    place: Array  # by heat, from 0
    hours_since_published: Array  # or else since the first view; NaN if neither is known

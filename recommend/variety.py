"""What keeps a list from repeating itself: finding copies of a story, and ordering for variety.

A near copy may be the story's next development. So it gives way only within one list, and what a
reader has had hides nothing but exact copies.
"""

import re
import unicodedata
from collections import defaultdict
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from bigfair.core.ragged import Array
from bigfair.recommend.catalogue import Columns
from bigfair.signals.totals import MICROSECONDS_PER_HOUR

HOURS_APART = 48  # Beyond that it is another story: some headlines return every week.
NEXT_EDITION_HOURS = 12  # A title that returns this much later is news to who read the last one.
FEWEST_SHARED_WORDS = 4
MOST_WORDS_OF_A_NAME = 6

_MOST_COMPARED = 100  # Near copies are looked for among the first places. Exact ones, among all.

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(f"[{_UNSPACED}]|[^ {_UNSPACED}]+")
_LETTER_PAIR = re.compile(f"(?=([{_UNSPACED}]{{2}}))")
_SIGN = re.compile(r"[^\w ]|_")
_BEFORE_A_SITE = re.compile(r"\||\s(?:[-\u2013\u2014·•»/]|--|::)\s")

VARIED_POOL = 100


class Headline(NamedTuple):
    whole: str  # without letter case or punctuation
    text: str  # the same, without what seems to be a site's name
    words: frozenset[str]
    names: frozenset[str]  # the words that are not in lower case, such as numbers
    parts: frozenset[frozenset[str]]  # the words between separators

    def is_near(self, other: "Headline") -> bool:
        """They share half their words, and are not one template with two places, people or figures."""
        if not _overlap(self.words, other.words):
            return False
        # A whole part that both have, beside parts of their own, names a site or a series.
        own, theirs = self.parts - other.parts, other.parts - self.parts
        if own and theirs and not _overlap(frozenset(chain(*own)), frozenset(chain(*theirs))):
            return False
        return self.names <= other.words or other.names <= self.words


@lru_cache(2**15)
def headline_of(title: str) -> Headline:
    title = unicodedata.normalize("NFKC", title)
    story, *rest = _BEFORE_A_SITE.split(title)
    while rest and _is_name(rest[-1]) and not _is_name(story):
        rest.pop()
    parts = [part for each in (story, *rest) for part in each.split(":")]
    by_part = [_words_of(part) for part in parts]
    written = list(chain(*by_part))
    names = frozenset(word.casefold() for word in written if not word[0].islower())
    # Where most words are capitalized, what looks like a site's name may be the news.
    is_site_sure = any(word.islower() and len(word) > 3 for word in written)
    whole = " ".join(_words_of(title)).casefold() or title
    text = " ".join(written).casefold() if is_site_sure else whole
    # Without spaces, each two letters in a row count as a word too.
    compared = frozenset(
        frozenset([*map(str.casefold, words), *_LETTER_PAIR.findall(part)])
        for part, words in zip(parts, by_part, strict=True)
        if words
    )
    return Headline(whole, text, frozenset(chain(*compared)), names, compared)


def _words_of(text: str) -> list[str]:
    """Marks stay in their words, since they are the vowels of scripts such as Hindi's."""
    plain = _SIGN.sub(
        lambda sign: sign[0] if unicodedata.category(sign[0])[0] == "M" else " ", text
    )
    return _WORD.findall(plain)


def _is_name(part: str) -> bool:
    """Such as "Bank of Orra News" or "orra.com", but not "found safe" or "Part 2"."""
    words = _words_of(part)
    if not 0 < len(words) <= MOST_WORDS_OF_A_NAME or any(map(str.isdigit, words)):
        return False
    lower = [word for word in part.split() if word.islower() and "." not in word[:-1]]
    return all(len(word) <= 3 and word != words[-1] for word in lower)


def _overlap(words: frozenset[str], others: frozenset[str]) -> bool:
    shared = len(words & others)
    return shared >= FEWEST_SHARED_WORDS and 3 * shared >= len(words) + len(others)


class SeenStories:
    """The stories that a reader has had, and those listed so far. Articles are catalogue rows."""

    def __init__(self, columns: Columns, had: Array) -> None:
        self._columns = columns
        self._had: dict[str, list[float]] = defaultdict(list)
        self._listed: dict[str, list[float]] = defaultdict(list)
        self._compared: list[tuple[Headline, float]] = []
        for row in had.tolist():
            if columns.titles[row]:
                headline, hour = self._story(row)
                self._had[headline.whole].append(hour)

    def admit(self, row: int) -> bool:
        """Give it a place, unless it is a copy."""
        headline, hour = self._story(row)
        for other in self._had.get(headline.whole, ()):
            if _are_close(hour, other) and not hour - other >= NEXT_EDITION_HOURS:
                return False
        if any(_are_close(hour, other) for other in self._listed.get(headline.text, ())):
            return False
        if len(self._compared) < _MOST_COMPARED:
            if any(headline.is_near(h) and _are_close(hour, other) for h, other in self._compared):
                return False
            self._compared.append((headline, hour))
        self._listed[headline.text].append(hour)
        return True

    def _story(self, row: int) -> tuple[Headline, float]:
        hour = self._columns.published.item(row) / MICROSECONDS_PER_HOUR
        return headline_of(self._columns.titles[row]), hour


def _are_close(hour: float, other: float) -> bool:
    """An article without a date, which is NaN, may be of any day."""
    return not abs(hour - other) > HOURS_APART


def varied_order(
    scores: Array, vectors: Array, views: Array, weight: float, top: int | None
) -> Array:
    """Maximal marginal relevance (Carbonell and Goldstein, 1998), which also counts exposure.

    Each place goes to the article with the highest

        (1 - weight) × score - weight × (likeness + exposure) / 2.

    Score and exposure, log(1 + views), are scaled to run from 0 to 1. Likeness is the largest
    cosine with an article that has a place already, or 0.
    """
    if not len(scores):
        return np.zeros(0, np.int64)
    # News vectors share a large common part, which would make all of them look alike.
    centred = vectors - vectors.mean(0)
    directions = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12)
    merit = (1 - weight) * _scaled(scores) - weight * _scaled(np.log1p(views)) / 2
    likeness, order = np.zeros(len(scores)), []
    for _ in range(min(top or len(scores), len(scores))):
        order.append(chosen := np.argmax(merit - weight * likeness / 2))
        merit[chosen] = -np.inf
        likeness = np.maximum(likeness, directions @ directions[chosen])
    return np.array(order)


def _scaled(values: Array) -> Array:
    scaled: Array = (values - values.min()) / (np.ptp(values) or 1)
    return scaled

"""Finding copies of a story that is already in a list, or that its reader has read."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from bigfair.core.histories import HISTORY_LIMIT
from bigfair.core.ragged import Array
from bigfair.serve.ranking.catalogue import Columns
from bigfair.signals.totals import MICROSECONDS_PER_HOUR

HOURS_APART = 48  # Beyond that it is another story: some headlines return every week.
FEWEST_SHARED_WORDS = 4

# Near copies are looked for among the latest clicks and the first places. Exact ones, among all.
_MOST_COMPARED = HISTORY_LIMIT + 100


class Headline(NamedTuple):
    text: str  # without letter case or punctuation
    words: frozenset[str]
    names: frozenset[str]  # the words that are capitalized, and numbers

    def is_near(self, other: "Headline") -> bool:
        """They share half their words, and are not one template with two places, people or figures."""
        shared = len(self.words & other.words)
        if shared < FEWEST_SHARED_WORDS or 2 * shared < len(self.words | other.words):
            return False
        return self.names <= other.words or other.names <= self.words


@lru_cache(2**15)
def headline_of(title: str) -> Headline:
    written = re.findall(r"\w+", title)
    words = [word.casefold() for word in written]
    names = frozenset(word.casefold() for word in written if not word[0].islower())
    return Headline(" ".join(words) or title, frozenset(words), names)


class SeenStories:
    """The stories that a reader has read, and those listed so far. Articles are catalogue rows."""

    def __init__(self, columns: Columns, read: Array, merges_near_copies: bool) -> None:
        self._columns = columns
        self._room = _MOST_COMPARED if merges_near_copies else 0
        self._times: dict[str, list[float]] = defaultdict(list)
        self._compared: list[tuple[Headline, float]] = []
        for number, row in enumerate(read[::-1].tolist()):
            if columns.titles[row]:
                self._add(row, is_compared=number < HISTORY_LIMIT)

    def admit(self, row: int) -> bool:
        """Give it a place, unless it is a copy."""
        if is_new := not self.has(row):
            self._add(row, is_compared=True)
        return is_new

    def has(self, row: int) -> bool:
        headline, time = self._story(row)
        if any(_are_close(time, other) for other in self._times.get(headline.text, ())):
            return True
        return len(self._compared) < self._room and any(
            headline.is_near(theirs) and _are_close(time, other) for theirs, other in self._compared
        )

    def _add(self, row: int, is_compared: bool) -> None:
        headline, time = self._story(row)
        self._times[headline.text].append(time)
        if is_compared and len(self._compared) < self._room:
            self._compared.append((headline, time))

    def _story(self, row: int) -> tuple[Headline, float]:
        return headline_of(self._columns.titles[row]), self._columns.published.item(row)


def _are_close(time: float, other: float) -> bool:
    """An article without a date may be of any day."""
    return not abs(time - other) > HOURS_APART * MICROSECONDS_PER_HOUR

"""One story, once: which articles tell a story that a list, or its reader, has already."""

import re
from collections import defaultdict
from functools import lru_cache

from bigfair.core.histories import HISTORY_LIMIT
from bigfair.core.ragged import Array
from bigfair.ranker.pool import MICROSECONDS_PER_HOUR
from bigfair.serve.ranking.catalogue import Columns

HOURS_APART = 48  # Beyond that it is another story: some headlines return every week.
SHARED_WORDS = 0.6  # of all that either title has

# Near copies are looked for among the latest clicks and the first places. Exact ones, among all.
_MOST_COMPARED = HISTORY_LIMIT + 100


@lru_cache(2**15)
def _words_of(title: str) -> tuple[str, frozenset[str]]:
    words = re.findall(r"\w+", title.casefold())
    return " ".join(words) or title, frozenset(words)


class Stories:
    """Those that a reader has read, and then those that get a place. Articles are rows."""

    def __init__(self, columns: Columns, read: Array, merges_near_copies: bool) -> None:
        self._columns = columns
        self._room = _MOST_COMPARED if merges_near_copies else 0
        self._times: dict[str, list[float]] = defaultdict(list)
        self._compared: list[tuple[frozenset[str], float]] = []
        for number, row in enumerate(read[::-1].tolist()):
            self._add(row, is_compared=number < HISTORY_LIMIT)

    def admit(self, row: int) -> bool:
        """Give it a place, unless it is a copy."""
        if is_new := not self.has(row):
            self._add(row, is_compared=True)
        return is_new

    def has(self, row: int) -> bool:
        (headline, words), time = (
            _words_of(self._columns.titles[row]),
            self._columns.published.item(row),
        )
        if any(_are_close(time, other) for other in self._times.get(headline, ())):
            return True
        return len(self._compared) < self._room and any(
            len(words & theirs) / len(words | theirs) >= SHARED_WORDS
            for theirs, other in self._compared
            if _are_close(time, other) and not words.isdisjoint(theirs)
        )

    def _add(self, row: int, is_compared: bool) -> None:
        if title := self._columns.titles[row]:
            (headline, words), time = _words_of(title), self._columns.published.item(row)
            self._times[headline].append(time)
            if is_compared and len(self._compared) < self._room:
                self._compared.append((words, time))


def _are_close(time: float, other: float) -> bool:
    """An article without a date may be of any day."""
    return not abs(time - other) > HOURS_APART * MICROSECONDS_PER_HOUR

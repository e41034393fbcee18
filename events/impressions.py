"""What an impression is: the joining of a reader's views and clicks.

- Views with one impression id are one impression, until they pause for longer than `LONGEST_PAUSE`.
- Views with no id are one if each follows the last within the view gap.
- A click that names its impression belongs to it, however late it comes.
- A click that names none belongs to the reader's latest view of the article, within `LONGEST_PAUSE`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.hashing import hash_text
from bigfair.core.ragged import Array, Ragged, ranges, starts_of_runs

LONGEST_PAUSE = 6 * 3_600 * 10**6
UNNAMED = -1

_GAPS_IN_A_PAGE = 30  # A longer series is a bot's many pages.
_CLOCKS_MAY_DIFFER_BY = 10 * 60 * 10**6


@dataclass(frozen=True)
class Entries:
    """All that some readers did, in the order of reader and time.

    An entry is a click alone, or views at one instant. A logged-out reader lasts for one impression.
    """

    reader: Array
    name: Array  # from `names_for`
    time: Array
    click_alone: Array
    news: Ragged  # each entry's articles, numbered from 0
    clicked: Array  # for each of those


def names_for(impression_ids: pa.Array | pa.ChunkedArray) -> Array:
    """A number for each id, and `UNNAMED` for a null."""
    numbers = (hash_text(impression_ids.fill_null("")) >> np.uint64(1)).view(np.int64)
    return np.where(np.asarray(impression_ids.is_null()), UNNAMED, numbers)


@dataclass(frozen=True)
class Joined:
    """Each array has a value for each row of the log, in the order of impression and time."""

    row: Array  # its place in `Entries.clicked`
    entry: Array
    impression: Array  # numbered from 0
    time: Array
    news: Array
    pair: Array  # equal for one article in one impression
    event: Array  # equal for rows that say the very same
    clicked: Array
    click_alone: Array

    @property
    def views(self) -> Array:
        return np.flatnonzero(~self.click_alone)

    def heads(self, rows: Array) -> Array:
        """The first of these rows in each impression, which begins with its first view."""
        found: Array = rows[differs(self.impression[rows])]
        return found

    def candidates(self) -> tuple[Array, Array]:
        """The first row that shows each article of each impression, and whether it was clicked."""
        views = self.views
        first = np.sort(views[np.unique(self.pair[views], return_index=True)[1]])
        return first, among(self.pair[first], self.pair[self.clicked])

    def clicks(self, shown: Array) -> tuple[Array, Array, Array]:
        """Each distinct click's row, whether it is on one of the `shown` rows, and its time."""
        rows = np.flatnonzero(self.clicked)
        rows = rows[np.unique(self.event[rows], return_index=True)[1]]
        # One that is told both on its view and alone counts once, at the time of the latter.
        alone = self.click_alone[rows]
        rows = rows[alone | ~among(self.pair[rows], self.pair[rows[alone]])]
        was_shown = among(self.pair[rows], self.pair[shown])
        # It cannot precede its impression, whatever two clocks say, or it would leak into it.
        began = np.zeros(self.impression[-1] + 1, np.int64)
        heads = self.heads(shown)
        began[self.impression[heads]] = self.time[heads]
        earliest = was_shown * began[self.impression[rows]]
        return rows, was_shown, np.maximum(self.time[rows], earliest)


def join(entries: Entries, view_gap: int, longest_pause: int = LONGEST_PAUSE) -> Joined:
    """Times are in microseconds. In a log of clicks only, `longest_pause` is 0."""
    names = _with_clicks_named(entries, _with_views_named(entries, view_gap))
    order = np.lexsort((names, entries.reader))
    lengths, time = entries.news.lengths[order], entries.time[order]
    row = ranges(entries.news.starts[order], lengths)
    news, clicked = Ragged(entries.news.values[row], lengths), entries.clicked[row]
    articles, alone = int(news.values.max()) + 1, entries.click_alone[order]

    begins = differs(entries.reader[order]) | differs(names[order])
    name = np.cumsum(begins) - 1
    if (time - time[begins][name] > longest_pause).any():
        is_view = ~alone
        if longest_pause:
            pair = name[news.rows] * articles + news.values
            is_view &= ~_repeat_views_as_clicks(pair, news, clicked, alone)
        begins |= _after_pauses(name, time, is_view, longest_pause)
    impression = np.cumsum(begins)[news.rows] - 1
    instant = np.cumsum(begins | differs(time))[news.rows] - 1
    return Joined(
        row=row,
        entry=order[news.rows],
        impression=impression,
        time=time[news.rows],
        news=news.values,
        pair=impression * articles + news.values,
        event=(instant * articles + news.values) * 4 + 2 * alone[news.rows] + clicked,
        clicked=clicked,
        click_alone=alone[news.rows],
    )


def _with_views_named(entries: Entries, gap: int) -> Array:
    """An entry with no name gets that of its instant, and a view that of its page's first."""
    reader, time, unnamed = entries.reader, entries.time, entries.name == UNNAMED
    instant = UNNAMED - np.cumsum(differs(reader) | differs(time))
    names = np.where(unnamed, instant, entries.name)
    views = np.flatnonzero(unnamed & ~entries.click_alone)
    begins = differs(reader[views]) | (np.diff(time[views], prepend=0) > gap)
    first, last = (views[ends][np.cumsum(begins) - 1] for ends in (begins, np.roll(begins, -1)))
    is_page = time[last] - time[first] <= _GAPS_IN_A_PAGE * gap
    names[views[is_page]] = instant[first[is_page]]
    return names


def _with_clicks_named(entries: Entries, names: Array) -> Array:
    """A click with no name of its own gets that of its reader's latest view of the article."""
    if not (seeks := (entries.name == UNNAMED) & entries.click_alone).any():
        return names
    entry = entries.news.rows
    reader = np.cumsum(differs(entries.reader))[entry]
    pair = reader * (int(entries.news.values.max()) + 1) + entries.news.values
    matters = (seeks | ~entries.click_alone)[entry] & among(pair, pair[seeks[entry]])
    entry, pair = entry[matters], pair[matters]
    order = np.lexsort((names[entry], seeks[entry], entries.time[entry], pair))
    entry, pair = entry[order], pair[order]
    view = last_marked(~seeks[entry], pair)
    found = (view >= 0) & (entries.time[entry] - entries.time[entry[view]] <= LONGEST_PAUSE)
    names[entry[found]] = names[entry[view[found]]]
    return names


def _repeat_views_as_clicks(pair: Array, news: Ragged, clicked: Array, alone: Array) -> Array:
    """Whether an entry only tells of earlier views again, now clicked. Many logs send a click so."""
    views = np.flatnonzero(~alone[news.rows])
    is_new = ~clicked
    is_new[views[np.unique(pair[views], return_index=True)[1]]] = True
    repeats: Array = np.bincount(news.rows, is_new, len(news)) == 0
    return repeats


def _after_pauses(name: Array, time: Array, is_view: Array, longest_pause: int) -> Array:
    """Where a name begins another impression: at a view, or at a click stamped just before it."""
    before = np.roll(last_marked(is_view | (last_marked(is_view, name) < 0), name), 1)
    views = np.flatnonzero(is_view & ~differs(name) & (time - time[before] > longest_pause))
    begins = np.zeros(len(name), bool)
    begins[views] = True
    coming = len(name) - 1 - last_marked(begins[::-1], name[::-1])[::-1]
    is_near = coming < len(name)
    leeway = min(_CLOCKS_MAY_DIFFER_BY, longest_pause)
    is_near[is_near] = time[coming[is_near]] - time[is_near] <= leeway
    first_of_the_near: Array = is_near & (differs(coming) | differs(is_near))
    return first_of_the_near


def differs(values: Array) -> Array:
    """Whether each differs from the one before."""
    return np.append(True, values[1:] != values[:-1])[: len(values)]


def among(values: Array, others: Array) -> Array:
    """`np.isin`, but several times faster for numbers that are nearly in order."""
    if not len(others := np.sort(others)):
        return np.zeros(len(values), bool)
    found: Array = others.take(others.searchsorted(values), mode="clip") == values
    return found


def last_marked(marked: Array, group: Array) -> Array:
    """For each place, the last marked one up to it in its run of `group`, or -1."""
    found = np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))
    return np.where(group[found] == group, found, -1)


def whole_readers(
    batches: Iterable[pa.Table],
    keys: Sequence[str],
    usual_bytes: int = 0,
    most_bytes: float = np.inf,
) -> Iterator[pa.Table]:
    """The same sorted rows, cut between readers. Only a robot with `most_bytes` of them is cut."""
    held, size = list[pa.Table](), 0
    for batch in batches:
        last = int(np.flatnonzero(starts_of_runs(*batch.select(keys).columns))[-1])
        if (last and size + batch.nbytes >= usual_bytes) or size > most_bytes:
            yield pa.concat_tables([*held, batch.slice(0, last)])
            held, size, batch = [], 0, batch.slice(last)
        held.append(batch)
        size += batch.nbytes
    if held:
        yield pa.concat_tables(held)

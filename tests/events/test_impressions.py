"""The joining of views and clicks, against a reading of its rules one row at a time."""

from collections import namedtuple

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from bigfair.core.ragged import Ragged
from bigfair.events.impressions import UNNAMED, Entries, join, whole_readers

Row = namedtuple("Row", "reader time news name clicked alone", defaults=(UNNAMED, False, False))
MINUTE, HOUR = 60, 3_600


def view(time, news, name=UNNAMED, clicked=False):
    return Row(0, time, news, name, clicked)


def click(time, news, name=UNNAMED):
    return Row(0, time, news, name, True, True)


def joined(rows, gap=2, **options):
    """Each impression's reader, start and labels, and each click's reader, article and time."""
    reader, time, news, name, clicked, alone = map(np.array, zip(*sorted(rows), strict=True))
    single = Ragged(news, np.ones(len(news), int))
    found = join(
        Entries(reader, name, time * 10**6, alone, single, clicked), gap * 10**6, **options
    )
    shown, labels = found.candidates()
    impressions = {}
    for row, label in zip(shown, labels, strict=True):
        start = reader[found.entry[row]], found.time[row] // 10**6, {}
        impressions.setdefault(found.impression[row], start)[2][found.news[row]] = label
    clicks, _, times = found.clicks(shown)
    told = zip(reader[found.entry[clicks]], found.news[clicks], times // 10**6, strict=True)
    return sorted(impressions.values(), key=ordering), sorted(told)


def ordering(impression):
    return *impression[:2], sorted(impression[2].items())


def expected(rows, gap=2):
    """For logs whose impression ids last less than six hours, and whose clicks follow views."""
    impressions, of_view, last = {}, {}, {}
    for row in sorted(row for row in rows if not row.alone):
        key = row.reader, row.name
        if row.name == UNNAMED:
            time, key = last.get(row.reader, (-np.inf, None))
            key = key if row.time - time <= gap else (row.reader, "at", row.time)
            last[row.reader] = row.time, key
        labels = impressions.setdefault(key, (row.reader, row.time, {}))[2]
        labels[row.news] = labels.get(row.news, False) or row.clicked
        of_view[row] = key
    for row in (row for row in rows if row.alone):
        key = row.reader, row.name
        if row.name == UNNAMED:
            views = [v for v in of_view if (v.reader, v.news) == (row.reader, row.news)]
            views = [v for v in views if 0 <= row.time - v.time <= 6 * HOUR]
            key = of_view[max(views, key=lambda v: (v.time, v.name))] if views else None
        if key in impressions and row.news in impressions[key][2]:
            impressions[key][2][row.news] = True
    return sorted(impressions.values(), key=ordering)


readers, articles, names = st.integers(0, 1), st.integers(0, 2), st.sampled_from([UNNAMED, 5, 6])
seconds = st.integers(0, 7)
views = st.builds(Row, readers, seconds, articles, names, st.booleans())
delays = st.builds(lambda hours, more: hours * HOUR + more, st.sampled_from([0, 6, 30]), seconds)
clicks = st.builds(Row, readers, delays, articles, names, st.just(True), st.just(True))


@settings(max_examples=300)
@given(st.lists(views | clicks, min_size=1, max_size=14), st.sampled_from([0, 2]))
def test_any_log_is_joined_as_the_rules_say(rows, gap):
    assert joined(rows, gap)[0] == expected(rows, gap)
    assert joined(rows + rows, gap) == joined(rows, gap)


def test_a_long_series_of_views_is_a_bots_many_pages():
    assert len(joined([view(2 * n, n) for n in range(31)])[0]) == 1
    assert len(joined([view(2 * n, n) for n in range(32)])[0]) == 32


def test_an_id_begins_another_impression_after_a_pause_between_views_only():
    rows = [view(0, 1, 5), click(5 * HOUR, 1, 5), view(10 * HOUR, 1, 5), click(90 * HOUR, 1, 5)]
    assert joined(rows)[0] == [(0, 0, {1: True}), (0, 10 * HOUR, {1: True})]


def test_a_view_that_comes_again_as_a_click_is_a_click_however_late():
    shown = [view(0, 1, 5), view(0, 2, 5)]
    late = view(9 * HOUR, 1, 5, clicked=True)
    assert joined([*shown, late]) == ([(0, 0, {1: True, 2: False})], [(0, 1, 9 * HOUR)])
    again = joined([*shown, late, view(9 * HOUR, 2, 5)])[0]
    assert again == [(0, 0, {1: False, 2: False}), (0, 9 * HOUR, {1: True, 2: False})]


def test_a_click_never_precedes_its_impression_whatever_the_clocks_say():
    days = [day * 24 * HOUR + MINUTE for day in range(3)]
    rows = [view(time, news, 5, (time, news) == (days[2], 2)) for time in days for news in (1, 2)]
    # Two are stamped before their views, and one is told both on its view and alone.
    rows += [click(days[0] - 30, 1, 5), click(days[1] - 30, 1, 5), click(days[2] + 9, 2, 5)]
    impressions, clicks = joined(rows)
    assert [list(labels.values()) for *_, labels in impressions] == [[1, 0], [1, 0], [0, 1]]
    assert clicks == [(0, 1, days[0]), (0, 1, days[1]), (0, 2, days[2] + 9)]


def test_in_a_log_of_clicks_each_instant_is_an_impression():
    rows = [view(time, 1, 5, clicked=True) for time in (0, 0, 1, 9 * HOUR)]
    assert [time for _, time, _ in joined(rows, 0, longest_pause=0)[0]] == [0, 1, 9 * HOUR]


def test_batches_are_cut_between_readers_unless_one_has_too_many_rows():
    def cut(**sizes):
        batches = [pa.table({"user": users}) for users in ([1, 1, 2], [2, 2], [2, 2], [2, 3, 4])]
        return [table["user"].to_pylist() for table in whole_readers(batches, ["user"], **sizes)]

    assert cut() == [[1, 1], [2, 2, 2, 2, 2, 2, 3], [4]]
    assert cut(usual_bytes=30) == [[1, 1, 2, 2, 2, 2, 2, 2, 3], [4]]
    assert cut(most_bytes=20) == [[1, 1], [2, 2, 2], [2, 2, 2, 3], [4]]

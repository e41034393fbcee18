"""The ETL and the service bound the clicks of logged-out readers alike."""

from collections import Counter

import numpy as np

from bigfair.signals.live.limits import LoggedOutClicks, Sighting
from bigfair.signals.replay import EventArrays
from bigfair.signals.reports import logged_out_surplus

HOUR = 3_600 * 10**6


def test_both_count_as_many_clicks_as_skips_and_three_more():
    """Article 0 is a robot's. Each click has had its view, so the service fears no burst."""
    rng, size = np.random.default_rng(0), 600
    times, news = np.sort(rng.integers(3 * HOUR, size=size)), rng.integers(4, size=size)
    is_click = rng.random(size) < np.where(news == 0, 0.9, 0.1)
    is_logged_out = rng.random(size) < 0.8
    cells = list(zip(times // HOUR, news, strict=True))

    def by_cell(rows):
        return Counter(cells[row] for row in rows)

    rows, clicked = np.arange(size), np.flatnonzero(is_click)
    theirs = rows[is_click & is_logged_out]
    skips = by_cell(rows[~is_click & is_logged_out])
    expected = {cell: min(count, skips[cell] + 3) for cell, count in by_cell(theirs).items()}
    assert sum(expected.values()) < len(theirs) - 50

    views, clicks = (EventArrays(some, news[some], times[some]) for some in (rows, clicked))
    surplus = clicked[logged_out_surplus(views, clicks, clicked, is_logged_out)]
    assert by_cell(np.setdiff1d(theirs, surplus)) == expected

    columns = (each.tolist() for each in (news, times, is_logged_out, is_click, is_click))
    admitted = LoggedOutClicks().admitted(list(map(Sighting, *columns)))
    assert rows[~np.array(admitted)].tolist() == sorted(surplus)

"""Popularity by brute force, written from docs/remedies.md and sharing no code with the ETL."""

from collections import namedtuple
from datetime import timedelta
from math import log

# `clicked` is the time of the click, False for none, and None where the log has no labels.
View = namedtuple("View", ["news_id", "time", "clicked"])


def views_of(impressions):
    """Where all of an impression's events have its time."""
    return [
        View(news, row["time"], None if row["labels"] is None else row["labels"][n] and row["time"])
        for row in impressions
        for n, news in enumerate(row["candidates"])
    ]


def counts_at(time, news_id, views, delay=timedelta(minutes=10)):
    """Clicks, labelled views, all views, and the age in hours."""
    now = time.replace(second=0, microsecond=0)
    horizon = now.replace(hour=0, minute=0) - timedelta(days=7)

    def hours_ago(times):
        reported = [(each + delay).replace(second=0, microsecond=0) for each in times]
        return [(now - each) / timedelta(hours=1) for each in reported if horizon <= each < now]

    own = [view for view in views if view.news_id == news_id]
    kinds = (
        hours_ago(view.clicked for view in own if view.clicked),
        hours_ago(view.time for view in own if view.clicked is not None),
        hours_ago(view.time for view in own),
    )
    return *(sum(0.5 ** (ago / 12) for ago in kind) for kind in kinds), max(kinds[2], default=0)


def signals_at(*arguments):
    clicks, views, exposure, age = counts_at(*arguments)
    return [log((clicks + 1) / (views + 25) * 25), log(1 + exposure), log(1 + min(age, 168))]

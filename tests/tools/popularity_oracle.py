"""Signals by brute force, written from docs/reference/signals.md and sharing no code with the ETL."""

from collections import defaultdict, namedtuple
from datetime import timedelta
from functools import cache
from math import log

from bigfair.store import Dataset
from support import impressions_of

# `clicked` is the time of the click, False for none, and None where the log has no labels.
# `visit` is the reader, and the day on which the view's impression began.
# `weight` is what the view counts for, at its position.
View = namedtuple(
    "View",
    ["news_id", "time", "clicked", "visit", "device", "page", "weight"],
    defaults=[None, None, None, 1],
)
DELAY = timedelta(minutes=10)


def views_of(impressions):
    """Where all of an impression's events have its time."""
    return [
        View(news, row["time"], row["labels"] and row["labels"][n] and row["time"], visit_of(row))
        for row in impressions
        for n, news in enumerate(row["candidates"])
    ]


def all_views(dataset):
    splits = [impressions_of(Dataset.open(dataset), name) for name in ("train", "valid", "test")]
    return views_of(row for split in splits for row in split.values())


def visit_of(row):
    return row["user_id"] and (row["user_id"], row["time"].date())


@cache
def minute_of(time, delay=timedelta(0)):
    return (time + delay).replace(second=0, microsecond=0)


def by_article(views):
    """An article's signals need only its own views, which spares the oracle most of its search."""
    found = defaultdict(list)
    for view in views:
        found[view.news_id].append(view)
    return found


def hours_ago(time, events, delay):
    """Of those that were reported before the time's minute, and are not forgotten."""
    now, hour = minute_of(time), timedelta(hours=1)
    horizon = now.replace(hour=0, minute=0) - timedelta(days=7)
    reported = [minute_of(each, delay) for each in events]
    return [(now - each) / hour for each in reported if horizon <= each < now]


def counts_at(time, news_id, views, delay=DELAY, half_life=12):
    """Clicks, labelled views, all views, and the age in hours."""
    own = [view for view in views if view.news_id == news_id]

    def faded(events, weight=1):
        return weight * sum(0.5 ** (ago / half_life) for ago in hours_ago(time, events, delay))

    def seen(some):
        weights = {view.weight for view in some}
        return sum(faded([v.time for v in some if v.weight == each], each) for each in weights)

    clicks = faded([view.clicked for view in own if view.clicked])
    age = max(hours_ago(time, [view.time for view in own], delay), default=0)
    return clicks, seen([view for view in own if view.clicked is not None]), seen(own), age


def own_counts_at(row, news_id, views, delay=DELAY):
    """The views and clicks of an impression's own reader, in impressions of its day."""
    own = [v for v in views if v.news_id == news_id and v.visit and v.visit == visit_of(row)]
    kinds = [view.time for view in own], [view.clicked for view in own if view.clicked]
    return [len(hours_ago(row["time"], events, delay)) for events in kinds]


def signals_at(row, news_id, views, delay):
    """The three signals, and then the details."""
    signals = []
    for half_life in (12, 3, 0.5):
        clicks, seen, exposure, age = counts_at(row["time"], news_id, views, delay, half_life)
        signals += [log((clicks + 1) / (seen + 25) * 25), log(1 + exposure)]
    signals.insert(2, log(1 + min(age, 168)))
    return signals + [log(1 + count) for count in own_counts_at(row, news_id, views, delay)]


def ranker_signals_at(row, news_id, views, delay=DELAY):
    """Those that the popularity mix does not read, by name. None is missing."""
    time, signals = row["time"], {}
    for suffix, half_life in (("", 12), (", 3h", 3), (", 30m", 0.5)):
        signals[f"clicks{suffix}"] = log(1 + counts_at(time, news_id, views, delay, half_life)[0])
    own = [v for v in views if v.news_id == news_id and v.visit == visit_of(row) and v.time < time]
    seconds = min([86_400, *((time - view.time).total_seconds() for view in own)])
    signals["views today"] = log(1 + len(own))
    signals["clicks today"] = log(1 + sum(bool(v.clicked and v.clicked < time) for v in own))
    signals["time since the last view"] = log(1 + seconds)
    audiences = {
        "within device": [view for view in views if view.device == row["device"]],
        "on this kind of page": [view for view in views if bool(view.page) == bool(row["page"])],
    }
    for where, theirs in audiences.items():
        clicks, seen, _, _ = counts_at(time, news_id, theirs, delay)
        part, whole = (counts_at(time, news_id, each, delay, 3)[2] for each in (theirs, views))
        is_known = row["device"] or "page" in where
        signals[f"click rate {where}"] = log((clicks + 1) / (seen + 25) * 25) if is_known else None
        signals[f"share of views {where}"] = log((1 + part) / (1 + whole)) if is_known else None
    return signals


def recent_clicks_at(row, views):
    since = row["time"] - timedelta(minutes=30)
    own = [view for view in views if view.clicked and view.visit == visit_of(row)]
    return sorted(view.news_id for view in own if since <= view.clicked < row["time"])

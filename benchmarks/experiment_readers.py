"""Simulated readers of an A/B test, who return on later days, for experiments.py and the tests.

Activity is log-normal, so that a few readers make most visits. Each has a click rate of their own,
which is higher for the more active. Arms multiply that rate, so the true lift is known.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

START = 1_709_251_200  # 2024-03-01, in seconds
ARTICLES_SHOWN = 3


@dataclass(frozen=True)
class Readers:
    treated: np.ndarray
    history_length: np.ndarray
    impressions: np.ndarray  # [days, readers]
    clicks: np.ndarray  # [days, readers], at most one for an impression


def simulate(
    seed,
    readers=6_000,
    days=14,
    lift=0.0,
    cold_lift=None,
    visits=1.0,
    share=0.5,
    activity=0.15,
    most_rate=0.5,
):
    """`activity` is the median reader's impressions a day.

    `visits` is the share of those that the treated keep after their first day.
    """
    rng = np.random.default_rng(seed)
    keenness = rng.normal(size=readers)
    treated = rng.random(readers) < share
    history_length = rng.poisson(6 * np.exp(keenness + rng.normal(size=readers)))
    rate = most_rate / (1 + np.exp(0.6 - 0.3 * keenness - rng.normal(size=readers)))
    lifts = np.where(history_length <= 5, lift if cold_lift is None else cold_lift, lift)
    # Impressions come in bursts: a reader's appetite also varies from day to day.
    appetite = activity * np.exp(1.3 * keenness)
    impressions = rng.poisson(appetite * rng.exponential(size=(days, readers)))
    has_entered = (np.cumsum(impressions, axis=0) - impressions) > 0
    impressions = rng.binomial(impressions, np.where(treated & has_entered, visits, 1))
    clicks = rng.binomial(impressions, rate * (1 + treated * lifts))
    return Readers(treated, history_length, impressions, clicks)


def event_log(readers, arms=("old", "new")):
    """A row for each shown article. `history_length` grows with each day's clicks."""
    days, users = np.nonzero(readers.impressions)
    counts = readers.impressions[days, users]
    day, user = np.repeat(days, counts), np.repeat(users, counts)
    turn = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    earlier_clicks = np.cumsum(readers.clicks, axis=0) - readers.clicks
    impressions = pa.table(
        {
            "user_id": np.char.add("reader-", user.astype(str)),
            "impression_id": np.arange(len(user)),
            "time": START + 86_400 * day + (user * 7_919) % 80_000 + turn,
            "arm": np.array(arms)[readers.treated[user].astype(int)],
            "history_length": readers.history_length[user] + earlier_clicks[day, user],
            "device": np.array(["phone", "desktop", "tablet"])[user % 3],
        }
    )
    shown, place = np.divmod(np.arange(len(user) * ARTICLES_SHOWN), ARTICLES_SHOWN)
    clicked = (turn < readers.clicks[day, user])[shown] & (place == 0)
    news = pa.array((shown + 31 * place) % 500)
    return (
        impressions.take(shown).append_column("news_id", news).append_column("clicked", [clicked])
    )

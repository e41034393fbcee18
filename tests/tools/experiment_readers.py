"""Simulated readers of an A/B test, who return on later days, and daily looks at their test.

Activity is log-normal, so that a few readers make most visits. Each has a click rate of their own,
which is higher for the more active. Arms multiply that rate, so the true lift is known.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.evaluate.experiment.decision import Plan, decide
from bigfair.evaluate.experiment.statistics import Sums
from bigfair.evaluate.experiment.tally import Tally
from bigfair.signals.totals import MICROSECONDS_PER_DAY

START = 1_709_251_200  # 2024-03-01, in seconds
ARTICLES_SHOWN = 3
READERS = 10_000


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


def looks(readers, share=0.5):
    """After each day: the command's result, and the z of the usual test."""
    plan = Plan("old", {"old": "old", "new": "new"}, {"old": 1 - share, "new": share})
    # In this order each group's readers are one slice, which is far faster to add up.
    group = 2 * readers.treated + (readers.history_length <= 5)
    order = np.argsort(group, kind="stable")
    bounds = np.searchsorted(group[order], range(5))
    so_far = np.zeros((3, len(order)), np.int64)
    for day, today in enumerate(zip(readers.impressions, readers.clicks, strict=True), 1):
        shown, clicked = (each[order] for each in today)
        so_far += [shown, clicked, clicked * (so_far[0] > 0)]
        entered = np.flatnonzero(so_far[0])
        impressions, clicks, later = (each[entered] for each in so_far)
        ends = entered.searchsorted(bounds)
        if not 0 < ends[2] < len(entered):
            continue
        tally = Tally(
            buckets=by_group(impressions, clicks, ends),
            later=by_group(np.ones_like(later), later, ends),
            days=set(range(day)),
            began=0,
            ended=day * MICROSECONDS_PER_DAY,
        )
        yield (
            decide(tally, plan, 5),
            usual_z(impressions, clicks, [slice(ends[2]), slice(ends[2], None)]),
        )


def by_group(impressions, clicks, ends):
    """Dot products give the command's sums several times as fast."""
    groups = ((impressions[a:b], clicks[a:b]) for a, b in itertools.pairwise(ends))
    sums = [Sums(*map(int, (len(m), m.sum(), c.sum(), m @ m, c @ c, m @ c))) for m, c in groups]
    return {"heavy": {"old": sums[0], "new": sums[2]}, "cold": {"old": sums[1], "new": sums[3]}}


def usual_z(impressions, clicks, arms):
    """The fixed-horizon test of the difference in rates, by the delta method over readers."""
    rates, variance = [], 0
    for arm in arms:
        shown, clicked = impressions[arm], clicks[arm]
        rates.append(clicked.sum() / shown.sum())
        variance += np.square(clicked - rates[-1] * shown).sum() / shown.sum() ** 2
    return (rates[1] - rates[0]) / math.sqrt(variance) if variance else 0


def one_test(seed, scenario):
    readers = simulate(seed, **{"readers": READERS} | scenario)
    results, zs = zip(*looks(readers, scenario.get("share", 0.5)), strict=True)
    overall = [result.arms[0].overall for result in results]
    lift = scenario.get("lift", 0)
    return {
        "called": any(group.outcome != "unknown" for group in overall),
        "covered": all(g.interval[0] <= lift <= g.interval[1] for g in overall if g.interval),
        "problem": any(result.problems for result in results),
        "once": abs(zs[-1]) > 1.96,
        "peeking": max(map(abs, zs)) > 1.96,
    }


def first_decision(seed, scenario):
    """What someone who looks daily does, on which day, and the day that the third look forecast."""
    readers, forecast = simulate(seed, **{"readers": READERS} | scenario), math.nan
    for day, (result, _) in enumerate(looks(readers), 1):
        if result.decision != "wait":
            return result.decision, day, forecast
        if day == 3:
            forecast = day + result.wait.days
    return "wait", math.inf, forecast

"""How often `bigfair experiment` is wrong, and how soon it decides, when it is looked at daily.

    python benchmarks/experiments.py [--tests 500]

Each simulated test goes through the command's own sums, intervals and decision. Beside it is the
usual 95% test, taken once on the last day, and taken every day.
"""

import argparse
import itertools
import math

import numpy as np

from bigfair.core.console import note, print_table
from bigfair.evaluate.experiment.decision import decide
from bigfair.evaluate.experiment.events import MICROSECONDS_PER_DAY
from bigfair.evaluate.experiment.plan import Plan
from bigfair.evaluate.experiment.statistics import Sums
from bigfair.evaluate.experiment.tally import Tally
from experiment_readers import simulate

SCENARIOS = {
    "A/A": {},
    "A/A, 400 readers": {"readers": 400},
    "A/A, a tenth in the new arm": {"share": 0.1},
    "A/A, 90 days, all return daily": {"readers": 500, "days": 90, "activity": 3},
    "A/A, 2% click, a tenth of 2,000": {"readers": 2_000, "share": 0.1, "most_rate": 0.045},
    "+5%": {"lift": 0.05},
    "+10%": {"lift": 0.1},
    "+20%": {"lift": 0.2},
    "+100%, 400 readers": {"lift": 1.0, "readers": 400},
    "+20%, cold readers -20%": {"lift": 0.2, "cold_lift": -0.2},
    "+20%, half the later visits": {"lift": 0.2, "visits": 0.5},
}
READERS = 10_000


def looks(readers, share=0.5):
    """After each day: the command's result, and the z of the usual test."""
    plan = Plan("old", {"old": "old", "new": "new"}, {"old": 1 - share, "new": share})
    # In this order each group's readers are one slice, which is far faster to add up.
    group = 2 * readers.treated + (readers.history_length <= 5)
    order = np.argsort(group, kind="stable")
    bounds = np.searchsorted(group[order], range(5))
    so_far = (each[:, order].cumsum(0) for each in (readers.impressions, readers.clicks))
    for day, (impressions, clicks) in enumerate(zip(*so_far, strict=True), 1):
        entered = np.flatnonzero(impressions)
        impressions, clicks, ends = (
            impressions[entered],
            clicks[entered],
            entered.searchsorted(bounds),
        )
        if not 0 < ends[2] < len(entered):
            continue
        sums = [
            Sums(*Sums.terms(impressions[a:b], clicks[a:b]).sum(0).tolist())
            for a, b in itertools.pairwise(ends)
        ]
        cells = {
            "heavy": {"old": sums[0], "new": sums[2]},
            "cold": {"old": sums[1], "new": sums[3]},
        }
        tally = Tally(warmths=cells, days=set(range(day)), span=(0, day * MICROSECONDS_PER_DAY))
        yield (
            decide(tally, plan, 5),
            usual_z(impressions, clicks, [slice(ends[2]), slice(ends[2], None)]),
        )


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
    day, decision = next(
        ((day, r.decision) for day, r in enumerate(results, 1) if r.decision != "wait"), (0, "wait")
    )
    later = (result.decision for result in results[6:] if result.decision != "wait")
    lift = scenario.get("lift", 0)
    forecast = results[2].wait  # that of the third day
    return {
        "called": any(group.outcome != "unknown" for group in overall),
        "covered": all(g.interval[0] <= lift <= g.interval[1] for g in overall if g.interval),
        "ship": decision == "ship",
        "hold": decision == "hold",
        "ship after a week": next(later, "wait") == "ship",
        "hold at the end": results[-1].decision == "hold",
        "problem": any(result.problems for result in results),
        "once": abs(zs[-1]) > 1.96,
        "peeking": max(map(abs, zs)) > 1.96,
        "day": day or np.nan,
        "forecast": 3 + forecast.days if forecast and not 0 < day <= 3 else np.nan,
        "day if later": (day or np.inf) if not 0 < day <= 3 else np.nan,
    }


def median_of(tests, name):
    values = [test[name] for test in tests if not math.isnan(test[name])]
    return f"{np.median(values):g}" if values else "-"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=500)
    count, rows = parser.parse_args().tests, []
    shares = [
        "called",
        "covered",
        "ship",
        "hold",
        "ship after a week",
        "hold at the end",
        "problem",
        "once",
        "peeking",
    ]
    days = ["day", "forecast", "day if later"]
    for number, (name, scenario) in enumerate(SCENARIOS.items()):
        tests = [one_test((1, number, seed), scenario) for seed in range(count)]
        cells = {each: f"{np.mean([test[each] for test in tests]):.1%}" for each in shares}
        if "cold_lift" in scenario:
            cells["covered"] = "-"  # The overall lift is then not the planted one.
        rows.append([name, *cells.values(), *(median_of(tests, each) for each in days)])
        note("  ".join(rows[-1]))
    header = [
        "Truth",
        "Ever better\nor worse",
        "Always\ncovered",
        "Ship",
        "Hold",
        "Ship, looking\nfrom day 7",
        "Hold on\nlast day",
        "Ever a\nproblem",
    ]
    header += ["Usual test,\nlast day", "Usual test,\nany day", "Day of\ndecision"]
    header += ["Undecided on day 3:\nforecast day", "Undecided on day 3:\nday of decision"]
    print_table(f"{count} simulated tests of each kind, with median days", header, rows)


if __name__ == "__main__":
    main()

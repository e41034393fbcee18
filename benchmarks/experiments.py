"""How often `bigfair experiment` is wrong, and how soon it decides, when it is looked at daily.

    python benchmarks/experiments.py [--tests 500]

Each simulated test goes through the command's own sums, intervals and decision. Beside it is the
usual 95% test, taken once on the last day, and taken every day.
"""

import argparse
import math

import numpy as np

from bigfair.core.console import note, print_table
from bigfair.tests.tools.experiment_readers import one_test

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

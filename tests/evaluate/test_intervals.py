"""Intervals and verdicts on simulated scores whose truth is known."""

from collections import Counter
from functools import partial
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import pytest

from bigfair.core.hashing import mix
from bigfair.core.ragged import Ragged
from bigfair.evaluate.bootstrap import MetricTotals, difference, outcome_of
from bigfair.evaluate.gates import check_gates, decided
from bigfair.evaluate.kernel import TALLIES, ScoredBatch, Tallies, tally
from bigfair.evaluate.options import RunGates
from bigfair.evaluate.plan import BUCKETS, CountingPlan, Scope, Segment
from bigfair.evaluate.results import Difference, Evaluation
from bigfair.evaluate.summary import Scored, segment_results, summarize
from bigfair.evaluate.workers import LocalWorkers, Step
from grids import slow

OVERALL, HEAVY, COLD = BUCKETS.values()
USER_SPREAD = 1.0


class Readers:
    """Each user is easy or hard to serve in all their impressions. A third of them are cold."""

    def __init__(self, users, seed, values=0):
        self.rng = np.random.default_rng(seed)
        self.user = np.repeat(np.arange(users), self.rng.geometric(0.25, users))
        self.cold = self.user % 3 == 0
        self.ease = self.rng.normal(0, USER_SPREAD, users)[self.user]
        self.keys = mix(seed, self.user).view(np.int64)
        self.value = self.user % max(values, 1)
        segments = [Segment("group", "group", list(map(str, range(values))))] if values else []
        self.plan = CountingPlan(5, [5], segments, np.zeros(0), np.zeros(0))

    def totals(self, cold_skill, heavy_skill):
        rows = len(self.user)
        scores = self.rng.normal(size=(rows, 4))
        scores[:, 0] += self.ease + np.where(self.cold, cold_skill, heavy_skill)
        shown = {
            "user": self.keys,
            "logged_out": np.zeros(rows, bool),
            "history_length": np.where(self.cold, 0, 9),
            "labels": Ragged(np.tile([1, 0, 0, 0], rows), np.full(rows, 4)).to_bytes(np.int8),
            "impression": np.arange(rows),
            "group": self.value,
        }
        batch, tallies = ScoredBatch(0, pa.table(shown), scores.ravel()), Tallies(self.plan)
        tallies.count(LocalWorkers(), [batch], Step(partial(tally, self.plan), TALLIES))
        return MetricTotals(tallies, 0)

    def by_value(self, cold_skill, heavy_skill):
        return segment_results([1], self.totals(cold_skill, heavy_skill))["group"]

    def summary(self, totals, step=1, **model):
        scope = Scope(self.plan, None, Evaluation(data="simulated", cold_threshold=5))
        return decided(summarize(scope, [Scored("model", totals, step, "", **model)]), RunGates())


def true_auc(skill):
    """A click's score less a non-click's is normal, with two noises and the user's ease in it."""
    return NormalDist().cdf(skill / (2 + USER_SPREAD**2) ** 0.5)


def evaluated(users, seed, cold_skills, heavy_skills):
    test, valid = Readers(users, 2 * seed), Readers(users, 2 * seed + 1)
    skills = dict(enumerate(zip(cold_skills, heavy_skills, strict=True), 1))
    on_test = {step: test.totals(*pair) for step, pair in skills.items()}
    on_valid = {step: valid.totals(*pair) for step, pair in skills.items()}
    best = max(on_valid, key=lambda step: on_valid[step].estimate(OVERALL).value)
    return test.summary(on_test, best, validation=on_valid)


@pytest.mark.slow
def test_intervals_cover_the_truth_95_times_in_100():
    truths = {
        "cold": true_auc(0.4),
        "heavy": true_auc(0.8),
        "gap": true_auc(0.8) - true_auc(0.4),
        "paired": true_auc(0.5) - true_auc(0.4),
    }
    covered = Counter()
    for trial in range(500):
        readers = Readers(900, trial)
        one, other = readers.totals(0.4, 0.8), readers.totals(0.5, 0.8)
        cold, heavy = one.estimate(COLD), one.estimate(HEAVY)
        intervals = {"cold": cold.interval, "heavy": heavy.interval}
        intervals["gap"] = difference(heavy, cold).interval
        intervals["paired"] = difference(other.estimate(COLD), cold).interval
        covered.update(
            name for name, (low, high) in intervals.items() if low <= truths[name] <= high
        )
    print(covered)
    assert all(460 <= covered[name] <= 490 for name in truths)


@pytest.mark.slow
def test_equally_good_checkpoints_look_unfair_to_the_paper_but_not_held_out():
    runs = [evaluated(600, trial, [0.4] * 4, [0.8] * 4).runs[0] for trial in range(60)]
    papers, held_out = np.array([(run.unfairness, run.held_out.unfairness) for run in runs]).T
    error = held_out.std() / len(runs) ** 0.5
    print(papers.mean(), held_out.mean(), error)
    assert papers.min() >= 0
    assert abs(held_out.mean()) < 2.5 * error < papers.mean()


def test_a_planted_decline_for_cold_users_is_found():
    evaluation = evaluated(30_000, 0, [0.3, 0.5, 0.4], [0.5, 0.7, 0.9])
    held_out = evaluation.runs[0].held_out
    print(held_out, true_auc(0.5) - true_auc(0.4))
    assert (held_out.best_cold_step, held_out.best_overall_step) == (2, 3)
    assert 0 < held_out.interval[0] < true_auc(0.5) - true_auc(0.4) < held_out.interval[1]
    assert [verdict.outcome for verdict in evaluation.verdicts] == ["worse", "worse"]


@pytest.mark.parametrize(
    ("users", "cold_skill", "outcome"),
    [(30, -2, "unknown"), (3000, 1.2, "better"), (100_000, 0.8, "none")],
)
def test_the_verdict_on_the_gap(users, cold_skill, outcome):
    assert evaluated(users, 1, [cold_skill], [0.8]).verdicts[0].outcome == outcome


@pytest.mark.parametrize(
    ("interval", "outcome"),
    [
        ((-0.0017, 0.0173), "unknown"),
        ((-0.0173, 0.0017), "unknown"),
        ((-0.009, 0.009), "none"),
        ((0.001, 0.002), "better"),
        ((-0.002, -0.001), "worse"),
    ],
)
def test_no_difference_needs_both_ends_within_the_margin(interval, outcome):
    effect = Difference(difference=np.mean(interval), interval=interval)
    assert outcome_of(effect, users=1000, margin=0.01) == outcome


@pytest.mark.parametrize(
    ("cold_skill", "said"), [(0.3, ("worse", "lower")), (1.3, ("better", "higher"))]
)
def test_a_sentence_says_who_is_ahead(cold_skill, said):
    evaluation = evaluated(3000, 1, [cold_skill], [0.8])
    gap = abs(evaluation.runs[0].gap.difference)
    claim, figures = evaluation.verdicts[0].sentence.split(": ")
    assert claim.startswith("It serves cold readers") and f"{said[0]} than heavy ones" in claim
    assert f"{100 * gap:.2f} points {said[1]}" in figures


def test_too_few_users_come_with_the_number_that_would_do():
    evaluation = evaluated(600, 1, [0.8], [0.8])
    sentence, gap = evaluation.verdicts[0].sentence, abs(evaluation.runs[0].gap.difference)
    assert (
        "cannot tell whether it serves cold readers worse" in sentence
        and "from 200 readers" in sentence
    )
    needed = int(sentence.rpartition("about ")[2].rstrip(".").replace(",", ""))
    low, high = evaluated(3 * needed, 1, [0.8], [0.8]).runs[0].gap.interval
    assert (high - low) / 2 == pytest.approx(max(gap, 0.01 - gap), rel=0.2)


def false_alarms(trials):
    reports = (Readers(2000, trial, values=20).by_value(0.4, 0.8) for trial in range(trials))
    return sum(any(v.against_rest.outcome == "worse" for v in values) for values in reports)


def test_twenty_equal_values_rarely_give_a_false_worse():
    assert false_alarms(40) <= 3  # Tested one by one, some 16 of these 40 would.


@pytest.mark.slow
def test_twenty_equal_values_give_a_false_worse_in_at_most_7_of_100_trials():
    print(alarms := false_alarms(500))
    assert alarms <= 35


@pytest.mark.parametrize("values", [2, slow(20)])
def test_a_planted_gap_of_three_points_among_2000_users_is_found(values):
    lower = NormalDist().inv_cdf(true_auc(0.8) - 0.03) * (2 + USER_SPREAD**2) ** 0.5
    found = 0
    for trial in range(10):
        readers = Readers(2000 * values, trial, values)
        skill = np.where(readers.value == 0, lower, 0.8)
        found += readers.by_value(skill, skill)[0].against_rest.outcome == "worse"
    print(found)
    assert found >= 8


@pytest.mark.parametrize("is_worse_too", [False, True])
def test_a_value_that_is_only_colder_is_told_from_one_that_is_worse(is_worse_too):
    readers = Readers(20_000, 0, values=2)
    readers.cold = readers.user % 10 < np.where(readers.value == 0, 7, 2)
    loss = 0.4 * is_worse_too * (readers.value == 0)
    evaluation = readers.summary({1: readers.totals(0.3 - loss, 0.8 - loss)})
    colder, _ = evaluation.runs[0].segments["group"]
    assert (colder.cold_share, colder.rest_cold_share) == (0.8, 0.2)
    assert colder.against_rest.outcome == "worse"
    assert (colder.like_for_like.outcome == "worse") == is_worse_too
    said = "does not explain" if is_worse_too else "explains most"
    assert said in evaluation.verdicts[-1].sentence


@pytest.mark.parametrize(("with_one_click", "harm"), [(0.2, (1, 0)), (0.6, None)])
def test_a_click_that_does_harm_gets_a_verdict(with_one_click, harm):
    readers = Readers(3000, 0)
    curve = {
        n: readers.totals(0, skill) for n, skill in {0: 0.6, 1: with_one_click, 50: 0.8}.items()
    }
    evaluation = readers.summary({1: readers.totals(0.4, 0.8)}, what_if=curve, what_if_step=1)
    found = evaluation.runs[0].what_if.harm
    assert (found and (found.clicks, found.fewer_clicks)) == harm
    assert any("worse for knowing more" in each.sentence for each in evaluation.verdicts) == bool(
        harm
    )
    [gate] = check_gates(RunGates(max_click_harm=0.01), evaluation)
    assert gate.passed == (harm is None)

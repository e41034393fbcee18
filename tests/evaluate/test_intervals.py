"""Intervals and verdicts on simulated scores whose truth is known."""

from collections import Counter
from statistics import NormalDist

import numpy as np
import pytest

from bigfair.core.hashing import mix
from bigfair.core.ragged import Ragged
from bigfair.evaluate.buckets import Buckets
from bigfair.evaluate.summary import Scored, difference, summarize
from bigfair.evaluate.totals import Audience, Tally, Totals

BUCKETS = Buckets(5, [5])
OVERALL, HEAVY, COLD = BUCKETS.named.values()
USER_SPREAD = 1.0


class Readers:
    """Each user is easy or hard to serve in all their impressions. A third of them are cold."""

    def __init__(self, users, seed):
        self.rng = np.random.default_rng(seed)
        self.user = np.repeat(np.arange(users), self.rng.geometric(0.25, users))
        self.cold = self.user % 3 == 0
        self.ease = self.rng.normal(0, USER_SPREAD, users)[self.user]
        self.keys = mix(seed, self.user)
        self.audience = Audience(Counter({1: -(-users // 3), 2: 2 * users // 3}))

    def totals(self, cold_skill, heavy_skill):
        scores = self.rng.normal(size=(len(self.user), 4))
        scores[:, 0] += self.ease + np.where(self.cold, cold_skill, heavy_skill)
        labels = Ragged(np.tile([1, 0, 0, 0], len(scores)), np.full(len(scores), 4))
        tally = Tally.of(self.keys, np.where(self.cold, 0, 9), labels, scores.ravel(), BUCKETS)
        return Totals(tally.sums, len(scores))


def true_auc(skill):
    """A click's score less a non-click's is normal, with two noises and the user's ease in it."""
    return NormalDist().cdf(skill / (2 + USER_SPREAD**2) ** 0.5)


def evaluated(users, seed, cold_skills, heavy_skills):
    test, valid = Readers(users, 2 * seed), Readers(users, 2 * seed + 1)
    skills = dict(enumerate(zip(cold_skills, heavy_skills, strict=True), 1))
    on_test, on_valid = (
        {step: each.totals(*s) for step, s in skills.items()} for each in (test, valid)
    )
    return summarize([Scored("model", on_test, on_valid)], BUCKETS, test.audience, "simulated")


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
    [(30, -2, "unknown"), (3000, 1.2, "better"), (40_000, 0.8, "none")],
)
def test_the_verdict_on_the_gap(users, cold_skill, outcome):
    assert evaluated(users, 1, [cold_skill], [0.8]).verdicts[0].outcome == outcome


def test_too_few_users_come_with_the_number_that_would_do():
    sentence = evaluated(600, 1, [0.8], [0.8]).verdicts[0].sentence
    assert "too few cold users to tell" in sentence
    needed = int(sentence.partition("about ")[2].split()[0].replace(",", ""))
    low, high = evaluated(3 * needed, 1, [0.8], [0.8]).runs[0].gap.interval
    assert (high - low) / 2 == pytest.approx(0.01, rel=0.2)

import numpy as np
import pytest

from bigfair.evaluate.bootstrap import Estimate, best_step, unfairness

# Overall and cold AUC at the checkpoints best for all and best for cold users, and unfairness.
PAPER_TABLE_2 = {
    "NAML": (67.89, 62.75, 67.86, 62.78, 0.03),
    "LSTUR": (68.45, 63.10, 68.42, 63.16, 0.06),
    "NRMS": (68.94, 63.29, 68.89, 63.34, 0.05),
    "BERT": (69.55, 64.28, 69.38, 64.63, 0.35),
    "RoBERTa": (69.58, 64.37, 69.42, 64.74, 0.37),
    "UniLM": (70.57, 65.32, 70.37, 65.64, 0.32),
}


def by_step(*values):
    return {step: Estimate(value, np.array([value])) for step, value in enumerate(values, 1)}


@pytest.mark.parametrize("model", PAPER_TABLE_2)
def test_the_papers_figures_give_the_papers_unfairness(model):
    overall, cold, overall_at_cold_best, cold_best, published = PAPER_TABLE_2[model]
    measured = unfairness(by_step(60, overall_at_cold_best, overall), by_step(55, cold_best, cold))
    assert measured.value == pytest.approx(published)


def test_the_earlier_step_wins_a_tie():
    assert best_step(dict(reversed(by_step(0.5, 0.7, 0.7).items()))) == 2


def test_one_checkpoint_or_no_cold_user_gives_no_unfairness():
    assert unfairness(by_step(0.7), by_step(0.6)) is None
    assert unfairness(by_step(0.7, 0.8), {}) is None

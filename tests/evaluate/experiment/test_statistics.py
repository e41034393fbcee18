"""An experiment's intervals and its test of the split, against oracles and simulated readers."""

import math

import numpy as np
import pytest
from scipy import special, stats

from bigfair import api
from bigfair.evaluate.experiment.statistics import LogRatio, Sums, is_uneven, radius
from experiment_readers import event_log, first_decision, looks, one_test, simulate


@pytest.mark.parametrize("variance", [1e-9, 1e-5, 1e-3, 0.1, 3, 1e4])
@pytest.mark.parametrize("error", [0.05, 1e-7])
def test_the_interval_ends_where_the_mixtures_likelihood_ratio_reaches_its_bound(variance, error):
    at = radius(variance, error)
    spreads = np.sqrt(variance + np.square([0.03, 0.15, 0.75]))
    logs = stats.norm.logpdf(at, scale=spreads) - stats.norm.logpdf(at, scale=variance**0.5)
    ratio = np.exp(logs).mean()
    assert ratio == pytest.approx(1 / error, rel=1e-4)


@pytest.mark.parametrize("counts", [(1, 300), (300, 1), (4, 40), (1e6, 1e7), (0.01, 500)])
def test_with_few_clicks_the_interval_is_a_binomial_likelihood_ratios(counts):
    ours, theirs = counts
    estimate = LogRatio(math.log(ours / theirs), 1 / ours, 1 / theirs)
    z = radius(estimate.variance, 0.05) / math.sqrt(estimate.variance)

    def likelihood(log_odds):
        return ours * special.log_expit(log_odds) + theirs * special.log_expit(-log_odds)

    low, high = estimate.interval(0.05)
    assert low < estimate.value < high
    for end in (low, high):
        assert 2 * (likelihood(estimate.value) - likelihood(end)) == pytest.approx(z * z, rel=1e-5)


@pytest.mark.parametrize(("count", "most"), [(200, 2.5), (50_000, 1.06)])
def test_the_variance_is_at_least_the_jackknifes_and_meets_it_with_many_readers(count, most):
    readers = simulate(0, count)
    impressions, clicks = readers.impressions.sum(0) + 1, readers.clicks.sum(0)
    rate = clicks.sum() / impressions.sum()
    left_out = (clicks.sum() - clicks) / (impressions.sum() - impressions)
    jackknife = np.square(left_out / rate - 1).sum()
    value, variance = Sums(*Sums.terms(impressions, clicks).sum(0).tolist()).log_rate()
    assert value == pytest.approx(math.log(rate))
    assert jackknife <= variance <= most * jackknife


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_the_split_is_uneven_where_a_beta_binomial_fits_it_a_hundred_times_better(share):
    counts = np.arange(int(8_000 * share), int(12_000 * share))
    fault = stats.betabinom.logpmf(counts, 10_000, 100 * share, 100 * (1 - share))
    expected = fault - stats.binom.logpmf(counts, 10_000, share) > math.log(100)
    assert [is_uneven(count, 10_000, share, 0.01) for count in counts] == expected.tolist()
    assert 0 < expected.mean() < 1


def test_the_simulated_looks_are_those_that_the_command_takes_at_a_log():
    readers = simulate(2, 2_000, days=5, lift=0.2)
    expected = list(looks(readers))[2][0].arms[0]
    found = api.experiment(event_log(readers), "old", until="2024-03-04").figures.arms[0]
    assert found.groups == expected.groups and found.later == expected.later


@pytest.mark.parametrize(
    ("tests", "readers"), [(40, 1_000), pytest.param(500, 10_000, marks=pytest.mark.slow)]
)
def test_daily_looks_rarely_mislead_where_they_would_with_the_usual_test(tests, readers):
    def share(name, results):
        return np.mean([result[name] for result in results])

    equal = [one_test(seed, {"readers": readers}) for seed in range(tests)]
    assert share("called", equal) <= 0.06 < share("peeking", equal)
    assert share("problem", equal) <= 0.02
    planted = [one_test(seed, {"readers": readers, "lift": 0.6}) for seed in range(tests)]
    assert share("covered", planted) >= 0.93


@pytest.mark.parametrize(
    ("tests", "days"), [(40, 14), pytest.param(300, 60, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("harm", "fewest", "most"),
    [({}, 0.8, 1), ({"cold_lift": -0.1}, 0, 0.05), ({"visits": 0.5}, 0, 0.05)],
)
def test_a_gain_ships_but_rarely_at_any_look_if_it_comes_with_a_large_harm(
    tests, days, harm, fewest, most
):
    scenario = {"readers": 4_000, "days": days, "lift": 0.5} | harm
    shipped = [first_decision(seed, scenario)[0] == "ship" for seed in range(tests)]
    assert fewest <= np.mean(shipped) <= most

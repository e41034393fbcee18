import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct

from bigfair.recommend.taste import SUBJECTS, Stories, directions_of, liking, subjects_of
from bigfair.signals.live.rates import ClickRates, View


def test_with_categories_alone_a_liking_is_the_ratio_of_clicks_to_expected_ones():
    seen = Stories(np.zeros((3, 2)), np.array([7, 7, 8]))
    stories = Stories(np.zeros((3, 2)), np.array([7, 8, 9]))
    found, k = liking(stories, seen, np.array([2.0, 1, 0]), np.array([0.2, 0.3, 4])), 1 / 0.4
    assert found == pytest.approx([(3 + k) / (0.5 + k), k / (4 + k), 1])


def test_within_a_category_a_liking_is_a_gaussian_processes_mean():
    chance = np.random.default_rng(0)
    directions = directions_of(chance.normal(size=(30, 6)), np.zeros(6))
    clicks, expected = chance.integers(3, size=20), chance.uniform(0.5, 2, 20)
    oracle = GaussianProcessRegressor(
        1.7 * DotProduct(np.sqrt(0.4 / 1.7)), alpha=1 / expected, optimizer=None
    ).fit(directions[:20], clicks / expected - 1)
    seen, stories = Stories(directions[:20], np.zeros(20)), Stories(directions[20:], np.zeros(10))
    wanted = (1 + oracle.predict(directions[20:])).clip(0.1)
    assert liking(stories, seen, clicks, expected) == pytest.approx(wanted)


def test_the_subjects_are_what_readers_differ_in_and_not_what_titles_differ_in():
    chance, topics = np.random.default_rng(0), np.arange(8_000) % 2
    vectors = chance.normal(size=(8_000, 3 * SUBJECTS))
    vectors[:, 0] = topics - 0.5  # half the spread of any other direction
    histories = [chance.choice(np.flatnonzero(topics == n % 2), 30) for n in range(300)]
    assert np.linalg.norm(subjects_of(histories, vectors)[0]) > 0.9
    assert subjects_of(histories[:10], vectors) is None


@pytest.mark.parametrize(("spread", "lowest", "highest"), [(0.1, 4, 4), (1.3, 0.5, 1)])
def test_rates_find_the_looks_the_ages_and_how_much_stories_differ(spread, lowest, highest):
    chance, rates = np.random.default_rng(0), ClickRates()
    appeals, count = chance.lognormal(0, spread, 150), 20_000
    stories, positions = chance.integers(150, size=count), chance.choice([1, 4], count)
    hours = chance.choice([1.0, 20.0], count)
    clicked = chance.random(count) < 0.1 * appeals[stories] / positions * np.where(hours > 1, 1, 2)
    rows = zip(*(each.tolist() for each in (stories, hours, positions, clicked)), strict=True)
    rates.hear((None, View(key, 0, age, place, True, True, was)) for key, age, place, was in rows)
    assert rates.look_at(4, True) / rates.look_at(1, True) == pytest.approx(1 / 4, rel=0.25)
    assert np.divide(*rates.by_age(np.array([1.0, 20]))) == pytest.approx(2, rel=0.2)
    [k], _ = rates.of_stories(np.array([-1]))
    assert lowest <= k <= highest

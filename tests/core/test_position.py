import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigfair.core.errors import InputError
from bigfair.core.metrics import (
    PositionEffect,
    impression_metrics,
    position_counts,
    weighted_metrics,
)
from bigfair.core.ragged import Ragged

CANDIDATE = st.tuples(
    st.booleans(), st.sampled_from([0.0, 1.0, 2.0]), st.sampled_from([1, 0.5, 0.125])
)


@given(st.lists(CANDIDATE, min_size=2, max_size=6), st.sampled_from([0, 0.3, 1]))
def test_over_all_that_a_reader_may_look_at_the_weighed_pairs_are_the_true_ones(
    candidates, scrolling
):
    wanted, scores, looks = map(np.array, zip(*candidates, strict=True))
    looked = np.array(list(itertools.product([False, True], repeat=len(wanted))))
    chances = (1 - scrolling) * np.where(looked, looks, 1 - looks).prod(1)
    depths = (np.arange(8)[:, None] + 0.5) / 8 < looks
    looked, chances = np.vstack([looked, depths]), np.append(chances, np.full(8, scrolling / 8))
    labels = Ragged((looked & wanted).ravel(), np.full(len(looked), len(wanted)))
    metrics, weights = weighted_metrics(
        labels, np.tile(scores, len(looked)), np.tile(looks, len(looked)), scrolling
    )

    won = [(a > b) + (a == b) / 2 for a in scores[wanted] for b in scores[~wanted]]
    assert chances @ weights * (len(wanted) - 1) == pytest.approx(len(won))
    assert chances @ metrics[:, 0] * (len(wanted) - 1) == pytest.approx(sum(won))


def test_with_one_click_in_each_list_and_no_effect_all_metrics_are_the_plain_ones():
    rng = np.random.default_rng(0)
    labels = Ragged(np.eye(12, dtype=int)[rng.integers(12, size=50)].ravel(), np.full(50, 12))
    scores = rng.integers(6, size=600)
    metrics, weights = weighted_metrics(labels, scores, np.ones(600))
    np.testing.assert_allclose(metrics, impression_metrics(labels, scores))
    assert (weights == 1).all()


@pytest.mark.parametrize(
    ("text", "third"),
    [("1/position", 1 / 3), (" 1 / Position ^ 0.5", 3**-0.5), ("8%, 5%, 2%", 0.25), ("1;.5", 0.5)],
)
def test_an_effect_is_read_as_people_type_it(text, third):
    looks = PositionEffect.parse(text).at(np.array([0, 1, 3]))
    np.testing.assert_allclose(looks, [1, 1, third], atol=1e-4)


@pytest.mark.parametrize("text", ["", "0.7", "1,0", "1,-1", "1,nan", "1/rank", "1,0,5;0,3"])
def test_an_effect_that_cannot_be_read_is_refused_with_examples(text):
    with pytest.raises(InputError, match="1/position"):
        PositionEffect.parse(text)


def shuffled_counts(looks, interest, lists, rng):
    positions = np.tile(np.arange(1, len(looks) + 1), lists)
    clicked = rng.random(len(positions)) < interest * looks[positions - 1]
    return position_counts(positions, clicked, np.full(len(positions), len(looks)))


def test_the_estimate_finds_a_shape_that_is_no_power_law_whatever_the_lists_lengths():
    rng, looks = np.random.default_rng(0), np.array([1, 0.9, 0.8, 0.3, 0.25, 0.4])
    counts = shuffled_counts(looks, 0.1, 200_000, rng) + shuffled_counts(
        looks[:2], 0.6, 50_000, rng
    )
    np.testing.assert_allclose(PositionEffect.estimate(counts).looks[:6], looks, atol=0.02)


def test_a_few_hundred_clicks_give_an_estimate_and_fewer_give_none():
    rng, looks = np.random.default_rng(0), 1 / np.arange(1, 11)
    assert PositionEffect.estimate(shuffled_counts(looks, 0.1, 300, rng)) is None
    effect = PositionEffect.estimate(shuffled_counts(looks, 0.1, 2_000, rng))
    np.testing.assert_allclose(effect.looks[:10], looks, rtol=0.25)

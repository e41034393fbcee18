"""The ranker's columns and its blend, against plain loops and scikit-learn."""

import math
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged
from bigfair.recommend.ranker.blend import fit_weights
from bigfair.recommend.ranker.columns import Clicks, columns_named, columns_of, table_of
from bigfair.signals.facts import NO_ARTICLE, UNKNOWN_PAGE, Likeness, Lists, lengths_of
from bigfair.store.run import Vocabulary

CATEGORIES = [0, 0, 1, 1, 2, math.nan]
VOCABULARY = Vocabulary(
    counted=["age"], categories=[], context={}, has_pages=True, is_sampled=False
)

articles = st.lists(st.integers(0, 5), max_size=5)
requests = st.lists(
    st.tuples(articles, articles, articles, st.integers(-3, 5)), min_size=1, max_size=4
)


def lists_of(asked):
    shown, history, recent = (
        Ragged.of([np.array(each[n], int) for each in asked]) for n in range(3)
    )
    pages, counted = np.array([each[3] for each in asked]), {"age": shown.values / 4}
    return Lists(
        shown, history, recent, pages, np.arange(len(asked)), {}, counted, np.array(CATEGORIES)
    )


def share_of(clicks, article):
    category = CATEGORIES[article]
    if not clicks or math.isnan(category):
        return math.nan
    return fmean(CATEGORIES[click] == category for click in clicks)


def in_list(name, value, values):
    values = [each for each in values if not math.isnan(each)] or [0]
    place = sum(each > value for each in values) + (values.count(value) - 1) / 2
    return {
        name: value,
        f"{name}, less the list's mean": value - fmean(values),
        f"{name}, place in the list": math.nan if math.isnan(value) else place,
    }


def plain_columns(hour, shown, history, recent, page, article):
    category, of_page = CATEGORIES[article], CATEGORIES[page] if page >= 0 else math.nan
    return {
        **in_list("age", article / 4, [each / 4 for each in shown]),
        **in_list(
            "category's share",
            share_of(history, article),
            [share_of(history, each) for each in shown],
        ),
        "category": category,
        "length of the list": len(shown),
        "hour": hour,
        "on an article's page": math.nan if page == UNKNOWN_PAGE else page != NO_ARTICLE,
        "is the page": math.nan if page == UNKNOWN_PAGE else page == article,
        "category of the page": math.nan if math.isnan(category + of_page) else category == of_page,
        "clicks in the history": len(history),
        "clicks of the visit": len(recent),
        "category's share of the visit": share_of(recent, article),
        "read before": article in history,
    }


@given(requests)
def test_each_derived_signal_equals_a_plain_loops(asked):
    columns = columns_of(VOCABULARY)
    rows = iter(table_of(columns, lists_of(asked)))
    for hour, request in enumerate(asked):
        for article in request[0]:
            ours = dict(zip((column.name for column in columns), next(rows), strict=True))
            expected = {n: float(v) for n, v in plain_columns(hour, *request, article).items()}
            assert ours == pytest.approx(expected, nan_ok=True, abs=1e-6)


@given(requests)
def test_each_likeness_equals_a_plain_loops(asked):
    vectors = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    cosines, place = cosine_similarity(vectors), 0
    like = Likeness(lists_of(asked), vectors, lengths_of(vectors))
    for shown, history, recent, page in asked:
        for own in (cosines[article] for article in shown):
            ours = like.mean_to_history, like.most_to_history, like.mean_to_recent, like.to_page
            to_history, to_recent = (own[each] if each else [0] for each in (history, recent))
            expected = fmean(to_history), max(to_history), fmean(to_recent), own[page] * (page >= 0)
            assert [each[place] for each in ours] == pytest.approx(expected, abs=1e-5)
            assert like.closest_click[place] == max(history, key=own.item, default=NO_ARTICLE)
            place += 1


def choices(lists):
    rng = np.random.default_rng(0)
    terms = {name: rng.normal(size=4 * lists) for name in ("a", "b", "noise")}
    merit = (1.5 * terms["a"] - 0.5 * terms["b"] + rng.gumbel(size=4 * lists)).reshape(-1, 4)
    clicked = merit == merit.max(1, keepdims=True)
    return terms, Clicks(Ragged(clicked.ravel().astype(np.int8), np.full(lists, 4)))


def test_with_much_validation_the_weights_are_those_of_a_logistic_regression_on_pairs():
    terms, clicks = choices(50_000)
    labels = clicks.labels
    values = np.column_stack(list(terms.values()))
    leads = values[labels.values == 1].repeat(3, axis=0) - values[labels.values == 0]
    oracle = LogisticRegression(C=1e9, fit_intercept=False)
    oracle.fit(np.concatenate([leads, -leads]), np.repeat([1, 0], len(leads)))
    weights = fit_weights(terms, clicks, {"a": 1})
    assert list(weights.values()) == pytest.approx(oracle.coef_[0], abs=0.02)


def test_the_weights_give_no_credit_for_what_only_raised_an_articles_position():
    rng, lengths = np.random.default_rng(0), np.full(20_000, 4)
    merit, whim = rng.normal(size=(2, len(lengths), 4))
    looks = 1 / (1 + (-whim).argsort(1).argsort(1))
    clicked = (merit + np.log(looks) + rng.gumbel(size=looks.shape)).argmax(1)
    labels = Ragged((np.arange(4) == clicked[:, None]).ravel().astype(np.int8), lengths)
    terms = {"merit": merit.ravel(), "whim": whim.ravel()}
    assert fit_weights(terms, Clicks(labels), {})["whim"] > 0.3
    offset = fit_weights(terms, Clicks(labels, offsets=np.log(looks).ravel()), {})
    assert offset == pytest.approx({"merit": 1, "whim": 0}, abs=0.04)
    inverse = 1 / looks[np.arange(len(lengths)), clicked]
    assert abs(fit_weights(terms, Clicks(labels, weights=inverse), {})["whim"]) < 0.1


def test_with_little_validation_the_weights_stay_near_the_prior():
    assert fit_weights(*choices(3), {"a": 1}) == pytest.approx(
        {"a": 1, "b": 0, "noise": 0}, abs=0.1
    )


def test_trees_that_read_a_signal_of_a_later_release_are_refused():
    with pytest.raises(InputError, match="'weather', that needs a newer bigfair"):
        columns_named(["age", "weather"], VOCABULARY)

import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score, roc_auc_score

from bigfair.core.metrics import UNIT, impression_metrics
from bigfair.core.ragged import Ragged
from bigfair.store.scores import auc_sums


def impressions(most_candidates):
    """Scores come from few values, so that ties are common."""
    candidate = st.tuples(st.integers(0, 1), st.sampled_from([-1.5, -0.0, 0.0, 0.25, 1.0, 7.0]))
    return st.lists(
        st.lists(candidate, min_size=1, max_size=most_candidates), min_size=1, max_size=4
    )


def measure(batch):
    labels, scores = map(np.array, zip(*itertools.chain(*batch), strict=True))
    return impression_metrics(Ragged(labels, np.array([len(each) for each in batch])), scores)


@given(impressions(most_candidates=16))
def test_auc_and_ndcg_equal_scikit_learns(batch):
    for impression, (auc, _, ndcg5, ndcg10) in zip(batch, measure(batch), strict=True):
        labels, scores = zip(*impression, strict=True)
        if len(set(labels)) == 1:
            assert np.isnan([auc, ndcg5, ndcg10]).all()
        else:
            assert auc == pytest.approx(roc_auc_score(labels, scores))
            assert ndcg5 == pytest.approx(ndcg_score([labels], [scores], k=5))
            assert ndcg10 == pytest.approx(ndcg_score([labels], [scores], k=10))


@given(impressions(most_candidates=6))
def test_mrr_equals_the_mean_over_all_orders_of_tied_candidates(batch):
    for impression, (_, mrr, _, _) in zip(batch, measure(batch), strict=True):
        if len({label for label, _ in impression}) == 2:
            orders = (sorted(o, key=lambda c: -c[1]) for o in itertools.permutations(impression))
            means = [np.mean([1 / r for r, (hit, _) in enumerate(o, 1) if hit]) for o in orders]
            assert mrr == pytest.approx(np.mean(means))


def test_scores_that_differ_only_in_double_precision_do_not_tie():
    assert measure([[(1, 1 + 1e-12), (0, 1.0)]])[0, 0] == 1


def test_means_leave_out_impressions_that_cannot_be_measured():
    scored = {"labels": [[1, 0], [1, 0], [0, 0]], "scores": [[2.0, 1.0], [1.0, 1.0], [1.0, 2.0]]}
    heavy, cold = auc_sums(pa.table(scored | {"history_length": [9, 9, 0]}), 5)
    assert (heavy[0] / UNIT, heavy[1] / heavy[0], cold[0]) == (2, 0.75, 0)

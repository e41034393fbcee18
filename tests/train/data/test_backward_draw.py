"""Which titles go back. step/test_forward.py holds their mean gradient against the exact one."""

from dataclasses import replace

import numpy as np
import pytest

from bigfair.model.titles import Titles
from bigfair.store import Dataset
from bigfair.train.data.backward_draw import LARGEST_WEIGHT, BackwardDraw
from bigfair.train.data.batches import Batcher, fit_backward_share
from bigfair.train.data.samples import HistoryDropout, distinct_news
from bigfair.train.data.shapes import survey
from bigfair.train.data.stream import SampleStream


@pytest.fixture(scope="module")
def surveyed(dataset):
    opened = Dataset.open(dataset)
    titles = Titles.of(opened.tokens(opened.manifest.token_tables[0]))
    return titles, survey(SampleStream(opened, titles.has_article, 16, HistoryDropout(0.5), 0), 1)


@pytest.mark.parametrize("share", [0.01, 0.6])
def test_candidates_and_cold_histories_always_go_back_and_no_weight_is_large(surveyed, share):
    titles, windows = surveyed
    draw = BackwardDraw(share, 0, titles.tokens.lengths)
    for step, [samples] in enumerate(windows):
        weights, news = draw.weights([samples], step), distinct_news([samples])
        cold = samples.history[samples.seen_by_teacher & samples.cold[:, None]]
        assert (weights[np.isin(news, [*samples.candidates.ravel(), *cold])] == 1).all()
        assert weights.max() <= LARGEST_WEIGHT
        if share > 0.5:
            assert abs(np.count_nonzero(weights) - share * len(news)) <= 1.01


def test_each_title_goes_back_as_often_as_its_chance_says(surveyed):
    titles, [window, *_] = surveyed
    draw = BackwardDraw(0.3, 0, titles.tokens.lengths)
    drawn = np.array([draw.weights(window, step) > 0 for step in range(1_000)])
    np.testing.assert_allclose(drawn.mean(0), draw.chances(window), atol=0.06)
    assert (replace(draw, seed=1).weights(window, 0) != draw.weights(window, 0)).any()


def test_the_encoder_still_gets_few_shapes(surveyed):
    titles, windows = surveyed
    draw = BackwardDraw(0.3, 0, titles.tokens.lengths)
    shapes, share = fit_backward_share(draw, windows, 1, 2_048)
    batcher = Batcher(titles, shapes, True, backward_share=share)
    made = [batcher.window(window, step) for step, window in enumerate(windows, 1_000)]
    for kind in ("micro_batches", "forward_only"):
        assert len({len(piece.titles) for window in made for piece in getattr(window, kind)}) <= 8

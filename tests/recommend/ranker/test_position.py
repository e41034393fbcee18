"""Learning from a simulated log whose clicks fall as 1/position, under a ranker with whims."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.stats import spearmanr

import placed_site
from bigfair import Recommender, api
from bigfair.store.run import Run, Selection, default_step
from replay import events_of, first_test_day, without_the_test
from support import bigfair, impressions_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def log():
    return placed_site.simulated(lists=6_000, seed=0)


@pytest.fixture(scope="module")
def merits(log):
    rows = log[0].to_pylist()
    return {(row["impression_id"], row["news_id"]): row["merit"] for row in rows}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, log, backbone, tiny):
    """Without the effect, and with it."""
    folder = tmp_path_factory.mktemp("placed")
    files = folder / "events.parquet", folder / "news.parquet"
    for table, file in zip(log, files, strict=True):
        pq.write_table(table, file)
    for name, effect in (("plain", None), ("fair", "1/position")):
        dataset = folder / f"{name}-dataset"
        api.etl_events(*files, dataset, test_days=1, tokenizer=backbone, position_effect=effect)
        bigfair("train", dataset, "--out", folder / name, *tiny, "--ranker", "--max-steps", 10)
        bigfair("score", folder / name)
    return Run.open(folder / "plain"), Run.open(folder / "fair")


def true_auc(rows, scores, merits):
    """What would be measured on endless clicks, if every position were looked at."""
    won = pairs = 0
    for row in rows:
        merit = np.array([merits[row["impression_id"], news] for news in row["candidates"]])
        chances = np.outer(merit, 1 - merit) * (1 - np.eye(len(merit)))
        leads = np.subtract.outer(*[np.array(scores(row), float)] * 2)
        won, pairs = won + (chances * (1 + np.sign(leads)) / 2).sum(), pairs + chances.sum()
    return won / pairs


def test_click_rates_follow_merit_and_no_longer_the_position(runs, merits):
    def correlations(run):
        rows = impressions_of(run.dataset(), "test")
        rates = [signals[0] for row in rows.values() for signals in row["signals"]]
        merit = [merits[key, news] for key, row in rows.items() for news in row["candidates"]]
        positions = np.arange(len(rates)) % placed_site.PLACES
        return spearmanr(rates, merit)[0], spearmanr(rates, positions)[0] - spearmanr(
            merit, positions
        )[0]

    (plain_merit, plain_bias), (fair_merit, fair_bias) = map(correlations, runs)
    assert fair_merit > plain_merit + 0.02
    assert abs(fair_bias) < abs(plain_bias) / 3


def test_the_ranker_orders_by_merit_better(runs, merits):
    plain, fair = (true_auc(first_test_day(run), lambda row: row["scores"], merits) for run in runs)
    assert fair > plain + 0.02


def test_validation_measures_merit_and_not_agreement_with_the_old_order(runs, merits):
    errors = []
    for run in runs:
        step, dataset = default_step(run), run.dataset()
        stored = run.scores(dataset.identity("valid"), step).read().to_pylist()
        scores = {row["impression_id"]: row["scores"] for row in stored}
        rows = impressions_of(dataset, "valid").values()
        truth = true_auc(rows, lambda row, scores=scores: scores[row["impression_id"]], merits)
        validated = Selection().validated(run, step)
        assert Selection(cold_threshold=5).validated(run, step) == validated
        errors.append(validated.overall - truth)
    print(errors)
    assert errors[0] > 0.05 and abs(errors[1]) < 0.025


@pytest.mark.parametrize("has_counted_the_day", [False, True])
def test_a_replayed_day_gets_the_scores_that_score_gave(runs, tmp_path, has_counted_the_day):
    run, day = runs[1], first_test_day(runs[1])
    dataset = run.dataset().location.path
    if not has_counted_the_day:
        dataset = without_the_test(run.dataset(), tmp_path / "dataset")
    bigfair("export", run.location.path, "--dataset", dataset, "--out", tmp_path / "model")
    recommender, differences = Recommender.load(tmp_path / "model"), []
    for impression in day[:400]:
        asked = {name: impression[name] for name in ("history", "candidates", "user_id", "time")}
        differences.extend(recommender.score(**asked) - np.array(impression["scores"]))
        events = enumerate(events_of(impression), 1)
        recommender.observe([event | {"position": position} for position, event in events])
    assert np.abs(differences).max() < 2e-3

"""Popularity, our own remedy, the choice of a checkpoint, and the what-if curve."""

import random

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

from bigfair import Recommender
from bigfair.model.encoders import PoolingUserEncoder
from bigfair.model.network import AdaptiveMix, Histories
from bigfair.model.registry import BUILT_IN
from bigfair.model.scorer import Scorer
from bigfair.store import Dataset
from bigfair.store.run import Run
from bigfair.train.data.stream import SampleStream
from bigfair.train.settings import TrainSettings
from grids import slow
from support import (
    bigfair,
    config_file,
    impressions_of,
    logged,
    mind_folder,
    released_command,
    stored_command,
    stored_training,
)


@pytest.fixture(scope="module")
def fads(tmp_path_factory, backbone):
    """All click the same few articles, which change each day and which no title gives away."""
    chance, folder = random.Random(0), tmp_path_factory.mktemp("fads")
    news = [[f"N{n}", "all", "", "pasta"] for n in range(40)]

    def day(number):
        ids = [f"N{10 * number + n}" for n in range(10)]
        for minute in range(0, 1_440, 8):
            shown = [f"{chance.choice(ids[:3])}-1", *(f"{n}-0" for n in chance.sample(ids[3:], 4))]
            time = f"2019-11-1{number} {minute // 60:02}:{minute % 60:02}"
            history = " ".join(f"N{n}" for n in range(chance.choice([0, 2, 20])))
            yield [f"{number}-{minute}", f"U{minute}", time, history, " ".join(shown)]

    train = mind_folder(folder / "train", [*day(0), *day(1), *day(2)], news)
    splits = ["--train", train, "--test", mind_folder(folder / "test", list(day(3)), news)]
    bigfair("etl", "mind", *splits, "--out", folder / "dataset", "--tokenizer", backbone)
    return folder / "dataset"


@pytest.mark.parametrize("model", BUILT_IN)
def test_every_model_learns_from_popularity_what_titles_cannot_tell(
    fads, backbone, tmp_path, model
):
    own = {"backbone": str(backbone)} if model == "plm-nr" else {"hidden_size": 8}
    config = config_file(tmp_path / "c.toml", model=model, attention_heads=2, max_steps=5, **own)
    bigfair("train", fads, "--out", tmp_path / "run", "--config", config, "--popularity")
    last = Run.open(tmp_path / "run").record.checkpoints[-1]
    assert min(last.heavy, last.cold) > 0.95


def test_reports_say_what_popularity_saw_and_show_it_alone(fads, tiny, tmp_path):
    train = ["train", fads, "--max-steps", 2]
    bigfair(*train, *tiny, "--out", tmp_path / "plain")
    bigfair(*train, "--init-from", tmp_path / "plain", "--popularity", "--out", tmp_path / "mixed")
    for name in ("plain", "mixed"):
        bigfair("score", tmp_path / name)
    command = ["evaluate", tmp_path / "plain", tmp_path / "mixed", "--out", tmp_path / "report"]
    results = bigfair(*command, "--json").json()
    rates = [
        roc_auc_score(row["labels"], [signals[0] for signals in row["signals"]])
        for row in impressions_of(Dataset.open(fads), "test").values()
    ]
    assert results["popularity_alone"]["overall"]["auc"] == pytest.approx(np.mean(rates))
    assert results["comparisons"][0]["cold"]["interval"][0] > 0.3
    page = (tmp_path / "report/report.html").read_text()
    assert "saw the earlier clicks of the test period" in page
    assert "Popularity alone" in page


def test_a_sample_carries_the_signals_of_the_candidates_that_were_drawn(fads):
    dataset = Dataset.open(fads)
    ids = dataset.news().to_table()["news_id"].to_pylist()
    stored = list(impressions_of(dataset, "train").values())  # Each has one click, so one sample.
    settings = TrainSettings(batch_size=200, drop_ratio=0)
    stream = SampleStream(dataset, np.ones(40, bool), settings, with_signals=True)
    [samples] = stream.batches(0, 1)
    for number, drawn, signals in zip(
        samples.numbers, samples.candidates, samples.signals.tolist(), strict=True
    ):
        own = dict(zip(stored[number]["candidates"], stored[number]["signals"], strict=True))
        with_details = [[*own[ids[news]], 1] for news in drawn]
        without = [[*own[ids[news]][:3], *[0] * 7] for news in drawn]
        assert signals in (with_details, without)
    assert 0.8 < samples.signals[:, 0, -1].mean() < 0.97
    for seen, short, length in zip(
        samples.seen_by_teacher, samples.seen_when_short, samples.short_length, strict=True
    ):
        assert list(np.flatnonzero(short)) == list(np.flatnonzero(seen))[::-1][:length][::-1]
    assert set(samples.short_length) == set(range(6))


def test_the_adaptive_mix_trusts_n_clicks_by_n_over_n_plus_3_at_first():
    user = PoolingUserEncoder(2).requires_grad_(False)
    user.newcomer[:] = torch.tensor([0.0, 4.0])
    seen = torch.arange(3) < torch.tensor([[0], [1], [3]])
    histories = Histories(torch.zeros(3, 3).long(), seen, torch.zeros(3), torch.zeros(3))
    vectors, scorer = torch.tensor([[8.0, 0.0]]), Scorer(user, AdaptiveMix())
    users = scorer.user_vectors(scorer.readers(vectors, user.per_news(vectors), histories))
    torch.testing.assert_close(users, torch.tensor([[0.0, 4.0], [2.0, 3.0], [4.0, 2.0]]))


def test_a_new_run_gets_the_adaptive_mix_and_a_warm_start_keeps_its_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_training(tmp_path))
    bigfair(*stored_command("plm-nr", "basic"))
    bigfair("train", "dataset", "--init-from", "basic", "--max-steps", 2, "--out", "warm")
    bigfair(*released_command("plm-nr", "new"), "--max-steps", 2)
    assert [name for name in ("basic", "warm", "new") if logged(name, "short_history_loss")] == [
        "new"
    ]


@pytest.mark.parametrize(
    "settings", [{}, {"zero_stage": 2, "precision": "fp16"}, slow({"zero_stage": 3})], ids=str
)
def test_a_checkpoint_is_the_weighted_mean_of_its_steps(dataset, tiny_with, tmp_path, settings):
    for name, is_on in (("plain", False), ("mean", True)):
        flags = tiny_with(max_steps=4, eval_every=1, average_weights=is_on, **settings)
        bigfair("train", dataset, *flags, "--out", tmp_path / name)
    plain, mean = (Run.open(tmp_path / name) for name in ("plain", "mean"))
    steps = [load_file(plain.weights(step).path) for step in (1, 2, 3, 4)]
    shares = [1 / 35, 4 / 35, 10 / 35, 20 / 35]  # Step t counts as t (t + 1) (t + 2).
    for name, found in load_file(mean.weights(4).path).items():
        expected = sum(share * each[name] for share, each in zip(shares, steps, strict=True))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6, msg=name)


def test_a_model_that_scores_by_cosine_serves_cosines(dataset, tiny_with, tmp_path):
    bigfair("train", dataset, *tiny_with(max_steps=2, cosine_scale=6.0), "--out", tmp_path / "run")
    bigfair("export", tmp_path / "run", "--out", tmp_path / "model")
    news = pq.read_table(tmp_path / "model" / "news.parquet").to_pydict()
    ids, vectors = news["news_id"][:20], np.array(news["vector"][:20])
    # A history of one click points where that article does.
    ranking = Recommender.load(tmp_path / "model").recommend(ids[:1], candidates=ids, top=None)
    expected = dict(zip(ids, 6 * cosine_similarity(vectors[:1], vectors)[0], strict=True))
    assert {each.news_id: each.score for each in ranking} == pytest.approx(expected, abs=1e-4)

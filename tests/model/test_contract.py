"""What every model must do, and every pair of a news encoder and a user encoder."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from bigfair import Recommender
from bigfair.core.ragged import Ragged
from bigfair.model.backbones.transformer import TransformerShape
from bigfair.model.network import Architecture, Histories
from bigfair.model.registry import BUILT_IN, USER_ENCODERS, build_network
from bigfair.model.scorer import Scorer
from bigfair.model.titles import pack
from bigfair.signals.definitions import MIX_INPUTS
from bigfair.store import Dataset
from bigfair.store.run import Run
from support import (
    BEHAVIORS,
    NEWS,
    assert_same_run,
    bigfair,
    config_file,
    impressions_of,
    mind_folder,
    on_ranks,
)

RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(1, 65, 40)
TOKENS, CATEGORIES = Ragged(RNG.integers(2, 50, LENGTHS.sum()), LENGTHS), RNG.integers(0, 4, 40)
SIGNALS = torch.from_numpy(RNG.random((5, len(MIX_INPUTS))))
SHAPE = {"vocabulary": 50, "positions": 64, "size": 16, "heads": 2, "inner_size": 24, "layers": 1}

PAIRS = list(itertools.product(BUILT_IN, USER_ENCODERS))
# Each model as it comes, and the two user encoders that none comes with.
SOME_PAIRS = [*((model, None) for model in BUILT_IN), ("nrms", "fastformer"), ("plm-nr", "miner")]
every_model = pytest.mark.parametrize("model", BUILT_IN)
every_pair = pytest.mark.parametrize(("model", "user_encoder"), PAIRS)


def random_network(model, user_encoder, seed=0):
    architecture = Architecture(
        model=model,
        attention_heads=2,
        backbone=TransformerShape(**SHAPE, activation="gelu", epsilon=1e-12),
        trainable_layers=1,
        user_encoder=user_encoder,
        interests=3,
        popularity=True,
        popularity_mix="adaptive",
        words=50,
        embedding_size=12,
        hidden_size=16,
        categories=3,
        users=5,
    )
    network = build_network(architecture, dropout=0.2).eval().requires_grad_(False)
    torch.manual_seed(seed)
    for parameter in network.parameters():
        parameter.normal_(std=0.3)
    return network


def scores(network, histories, users, company=(), places=None):
    """For candidates 0 to 4. `company` are other titles in the batch, `places` where clicks stand."""
    news = np.unique([*range(5), *company, *(click for history in histories for click in history)])
    packed, slots = pack(TOKENS, news, categories=CATEGORIES)
    vectors = network.news(packed, None).flatten(0, 1)[slots]
    count = len(histories)
    clicks, mask = torch.randint(len(news), (count, 50)), torch.zeros(count, 50).bool()
    for row, history in enumerate(histories):
        where = list(places or range(50))[: len(history)]
        clicks[row, where], mask[row, where] = torch.tensor(news.searchsorted(history)), True
    given = Histories(clicks, mask, torch.tensor(users), torch.zeros(count))
    scorer = Scorer(network.user, network.popularity)
    readers = scorer.readers(vectors, network.user.per_news(vectors), given)
    appeal = scorer.appeal(SIGNALS)

    [in_training] = scorer.of_samples(readers, vectors[:5].expand(count, -1, -1), appeal)
    shown = Ragged(np.tile(np.arange(5), count), np.full(count, 5))
    in_scoring = scorer.of_impressions(readers, vectors, shown, appeal.repeat(count))
    interest = scorer.interest_of_several(readers, [vectors[:5]] * count).view(count, 5)
    in_serving = network.popularity(interest, appeal, readers.clicks[:, None])
    for other in (in_scoring.view(count, 5), in_serving):
        torch.testing.assert_close(other, in_training, rtol=1e-4, atol=1e-5)
    return in_training


@every_pair
def test_batch_make_up_and_padding_change_no_score(model, user_encoder):
    network, histories = (
        random_network(model, user_encoder),
        [[7, 9, 7], [], [*range(10, 26)], [30]],
    )
    together = scores(network, histories, [1, 2, 0, 3], company=range(40))
    assert together.isfinite().all() and (together.std(1) > 0).all()
    for row, user in enumerate([1, 2, 0, 3]):
        alone = scores(network, [histories[row]], [user], places=range(2, 50, 3))
        torch.testing.assert_close(alone[0], together[row], rtol=1e-4, atol=1e-5)


@every_pair
def test_saving_and_loading_changes_nothing(model, user_encoder):
    saved, loaded = (random_network(model, user_encoder, seed) for seed in (0, 1))
    loaded.load_state_dict(load(save(saved.state_dict())))
    assert torch.equal(*(scores(network, [[7, 9]], [1]) for network in (saved, loaded)))


@pytest.fixture(scope="module")
def flags(tmp_path_factory, backbone):
    def of(model, **settings):
        own = {"embedding_size": 24, "hidden_size": 24}
        own = {"backbone": str(backbone)} if BUILT_IN[model].reads == "backbone" else own
        settings = {name: value for name, value in settings.items() if value is not None}
        file = tmp_path_factory.mktemp("settings") / "settings.toml"
        return [
            "--config",
            config_file(file, model=model, attention_heads=2, log_every=1, **own | settings),
        ]

    return of


@pytest.fixture(scope="module")
def trained(tmp_path_factory, planted, flags):
    folder = tmp_path_factory.mktemp("trained")
    for model in BUILT_IN:
        bigfair(
            "train",
            planted,
            "--out",
            folder / model,
            *flags(model, lr=3e-3, epochs=8, eval_every=999),
        )
    return folder


@pytest.mark.slow
@every_model
def test_it_learns_a_planted_signal(trained, model):
    assert Run.open(trained / model).record.checkpoints[-1].overall > 0.9


@pytest.fixture(scope="module")
def strange(tmp_path_factory, backbone, trained):
    """New users, categories and words, an empty title, an id with no article, an empty history."""
    folder = tmp_path_factory.mktemp("strange")
    news = [[*NEWS[0][:3], ""], ["N2", "", "", "Zzyzx"], *NEWS[2:]]
    rows = [*BEHAVIORS, ["4", "new", "2019-11-14 12:00", "N1 GONE", "N1-1 GONE-0 N2-0 N3-0"]]
    logs = mind_folder(folder / "logs", rows, news)
    tokenizers = [f"--tokenizer={each}" for each in (backbone, trained / "nrms")]
    bigfair(
        "etl", "mind", "--train", logs, "--test", logs, "--out", folder / "dataset", *tokenizers
    )
    return folder / "dataset"


@pytest.mark.slow
@every_model
def test_it_scores_and_trains_on_what_it_never_saw(trained, strange, model, tmp_path):
    run = Run.open(shutil.copytree(trained / model, tmp_path / "run"))
    bigfair("score", run.location, "--dataset", strange)
    scored = run.scores(Dataset.open(strange).identity("test"), run.steps()[-1]).read().to_pylist()
    assert len(scored) == 4
    assert all(np.isfinite(row["scores"]).all() and len(set(row["scores"])) > 1 for row in scored)
    bigfair(
        "train", strange, "--out", tmp_path / "warm", "--init-from", run.location, "--epochs", 1
    )
    warm = Run.open(tmp_path / "warm").record
    assert (warm.maps, warm.tokenizer_fingerprint) == (
        run.record.maps,
        run.record.tokenizer_fingerprint,
    )


@pytest.mark.slow
@pytest.mark.parametrize("user_encoder", USER_ENCODERS)
def test_every_user_encoder_learns_a_planted_signal(planted, flags, user_encoder, tmp_path):
    settings = {"user_encoder": user_encoder, "lr": 5e-3, "epochs": 5, "eval_every": 999}
    bigfair("train", planted, "--out", tmp_path, *flags("naml", **settings))
    assert Run.open(tmp_path).record.checkpoints[-1].overall > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("pairs", [SOME_PAIRS, PAIRS], ids=["some", "all"])
def test_two_ranks_equal_one(dataset, flags, pairs, tmp_path):
    settings = {"optimizer": "sgd", "lr": 0.5, "clip_norm": 0.0, "dropout": 0.0, "max_steps": 3}
    settings |= {"batch_size": 4, "popularity": True, "eval_every": 3}
    commands = []
    for number, (model, user_encoder) in enumerate(pairs):
        train = ["train", dataset, *flags(model, user_encoder=user_encoder, **settings), "--out"]
        bigfair(*train, tmp_path / str(number))
        commands += [[*train, tmp_path / f"{number}-{z}", "--zero-stage", z] for z in (2, 3)]
    on_ranks(2, tmp_path, commands)
    for number, stage in itertools.product(range(len(pairs)), (2, 3)):
        assert_same_run(tmp_path / f"{number}-{stage}", tmp_path / str(number), tolerance=5e-5)


@every_pair
def test_it_trains_in_fp16_with_bigfair_and_popularity(
    planted, flags, model, user_encoder, tmp_path
):
    settings = {"precision": "fp16", "zero_stage": 2, "max_steps": 2, "batch_size": 4}
    settings |= {"user_encoder": user_encoder, "popularity": True, "eval_every": 2}
    bigfair("train", planted, "--out", tmp_path, *flags(model, **settings))
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1])
    assert last["overflows"] == 0
    assert last["distillation_loss"] != 0 and last["short_history_loss"] > 0


@every_pair
def test_its_export_gives_its_scores_without_bigfair(planted, flags, model, user_encoder, tmp_path):
    settings = {"user_encoder": user_encoder, "fields": "title,category", "drop_ratio": 0}
    bigfair("train", planted, "--out", tmp_path / "run", *flags(model, max_steps=1, **settings))
    bigfair("export", tmp_path / "run", "--out", tmp_path / "model")
    dataset, recommender = Dataset.open(planted), Recommender.load(tmp_path / "model")
    impressions = impressions_of(dataset, "valid")
    scored = Run.open(tmp_path / "run").scores(dataset.identity("valid"), 1).read().to_pylist()
    for row in scored[:5]:
        asked = impressions[row["impression_id"]]
        served = recommender.score(asked["history"], asked["candidates"], user_id=row["user_id"])
        np.testing.assert_allclose(served, row["scores"], rtol=1e-4, atol=1e-5)

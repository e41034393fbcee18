"""What every model must do."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from bigfair.core.ragged import Ragged
from bigfair.model.architecture import Architecture
from bigfair.model.network import Histories, click_scores
from bigfair.model.packing import pack
from bigfair.model.registry import BUILT_IN, build_network
from bigfair.model.transformer import TransformerShape
from bigfair.store import Dataset
from bigfair.store.run import Run
from support import BEHAVIORS, NEWS, assert_same_run, bigfair, config_file, mind_folder, on_ranks

RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(1, 31, 40)
TOKENS, CATEGORIES = Ragged(RNG.integers(2, 50, LENGTHS.sum()), LENGTHS), RNG.integers(0, 4, 40)
SHAPE = {"vocabulary": 50, "positions": 32, "size": 16, "heads": 2, "inner_size": 24, "layers": 1}

every_model = pytest.mark.parametrize("model", BUILT_IN)


def random_network(model, seed=0):
    backbone = TransformerShape(**SHAPE, activation="gelu", epsilon=1e-12)
    sizes = {"words": 50, "embedding_size": 12, "hidden_size": 16, "categories": 3, "users": 5}
    architecture = Architecture(
        model=model, attention_heads=2, backbone=backbone, trainable_layers=1, **sizes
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
    clicks, mask = (
        torch.randint(len(news), (len(histories), 50)),
        torch.zeros(len(histories), 50).bool(),
    )
    for row, history in enumerate(histories):
        where = list(places or range(50))[: len(history)]
        clicks[row, where], mask[row, where] = torch.tensor(news.searchsorted(history)), True
    given = Histories(clicks, mask, torch.tensor(users), torch.zeros(len(users)))
    return click_scores(
        network.user(vectors, network.user.per_news(vectors), given), vectors[None, :5]
    )


@every_model
def test_batch_make_up_and_padding_change_no_score(model):
    network, histories = random_network(model), [[7, 9, 7], [], list(range(10, 26)), [30]]
    together = scores(network, histories, [1, 2, 0, 3], company=range(40))
    assert together.isfinite().all() and (together.std(1) > 0).all()
    for row, user in enumerate([1, 2, 0, 3]):
        alone = scores(network, [histories[row]], [user], places=range(2, 50, 3))
        torch.testing.assert_close(alone[0], together[row], rtol=1e-4, atol=1e-5)


@every_model
def test_saving_and_loading_changes_nothing(model):
    saved, loaded = random_network(model), random_network(model, seed=1)
    loaded.load_state_dict(load(save(saved.state_dict())))
    assert torch.equal(*(scores(network, [[7, 9]], [1]) for network in (saved, loaded)))


@pytest.fixture(scope="module")
def flags(tmp_path_factory, backbone):
    def of(model, **settings):
        own = {"embedding_size": 24, "hidden_size": 24}
        own = {"backbone": str(backbone)} if BUILT_IN[model].reads == "backbone" else own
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


def test_two_ranks_equal_one_for_every_model(dataset, flags, tmp_path):
    commands, sgd = (
        [],
        {"optimizer": "sgd", "lr": 0.5, "clip_norm": 0.0, "dropout": 0.0, "max_steps": 3},
    )
    for model in BUILT_IN:
        train = ["train", dataset, *flags(model, batch_size=4, **sgd)]
        bigfair(*train, "--out", tmp_path / model)
        commands += [
            [*train, "--out", tmp_path / f"{model}-{z}", "--zero-stage", z] for z in (2, 3)
        ]
    on_ranks(2, tmp_path, commands)
    for model in BUILT_IN:
        for stage in (2, 3):
            assert_same_run(tmp_path / f"{model}-{stage}", tmp_path / model, tolerance=5e-5)


@every_model
def test_it_trains_in_fp16_with_popularity_and_without_bigfair(planted, flags, model, tmp_path):
    settings = {
        "precision": "fp16",
        "zero_stage": 2,
        "drop_ratio": 0,
        "popularity": True,
        "max_steps": 3,
        "batch_size": 4,
    }
    bigfair("train", planted, "--out", tmp_path, *flags(model, **settings))
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[2])
    assert (last["overflows"], last["distillation_loss"]) == (0, 0)

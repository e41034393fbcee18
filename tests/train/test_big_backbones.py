"""Training transformers' own modules: whole, on top of a cache, and by LoRA."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from bigfair import Recommender
from bigfair.core.ragged import Ragged
from bigfair.model.backbones import halves_in
from bigfair.model.backbones.loading import load_backbone
from bigfair.model.backbones.stock import StockShape
from bigfair.model.network import Architecture
from bigfair.model.registry import build_network
from bigfair.model.titles import pack
from bigfair.store.run import Run
from bigfair.train.memory import bytes_per_token, gigabytes_needed, plan_memory
from bigfair.train.settings import MemorySettings
from grids import slow
from support import (
    assert_same_run,
    bigfair,
    bytes_kept_by,
    finish,
    generated_backbone,
    impressions_of,
    logged_steps,
    mind_folder,
    on_ranks,
    real_data,
    refused,
    start,
    wait_for,
)

FAMILIES = {
    "llama": {},
    "gpt2": {},
    "deberta-v2": {"relative_attention": True},
    "t5": {"d_kv": 8, "d_ff": 24},
    "bert": {},
    "albert": {"embedding_size": 8},  # which has one layer, and repeats it
}
SGD = {"optimizer": "sgd", "lr": 0.02, "clip_norm": 0.0, "dropout": 0.0}
REAL = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "answerdotai/ModernBERT-base"]


@pytest.fixture(scope="module")
def models(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("models")
    for kind, changes in FAMILIES.items():
        generated_backbone(folder / kind, kind, backbone / "vocab.txt", **changes)
    return folder


def assert_export_scores_as_its_run(run, model):
    dataset, [step] = run.dataset(), run.steps()
    impressions, recommender = impressions_of(dataset, "valid"), Recommender.load(model)
    for row in run.scores(dataset.identity("valid"), step).read().to_pylist()[:10]:
        asked = impressions[row["impression_id"]]
        served = recommender.score(asked["history"], asked["candidates"])
        np.testing.assert_allclose(served, row["scores"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "layers", "lora_rank"),
    [
        *((kind, 2, 4) for kind in FAMILIES if kind != "albert"),
        ("albert", 1, 0),
        slow("llama", 3, 4),
        ("llama", 0, 0),
        ("gpt2", 1, 0),
        slow("t5", 3, 0),
    ],
)
def test_it_trains_and_its_export_stands_alone(
    planted, models, tiny_with, tmp_path, kind, layers, lora_rank
):
    own = shutil.copytree(models / kind, tmp_path / "backbone")
    settings = {"trainable_layers": layers, "lora_rank": lora_rank, "max_steps": 4, "eval_every": 4}
    bigfair(
        "train",
        planted,
        "--out",
        tmp_path / "run",
        *tiny_with(**settings, lr=0.03),
        "--backbone",
        own,
    )
    shutil.rmtree(own)
    bigfair("export", tmp_path / "run", "--out", tmp_path / "model")
    assert_export_scores_as_its_run(Run.open(tmp_path / "run"), tmp_path / "model")

    tuned = load_file(tmp_path / "run/checkpoints/step-4.safetensors")
    of_backbone = {
        name: w for name, w in tuned.items() if name.startswith("news.transformer.model.")
    }
    assert bool(of_backbone) == bool(layers)
    assert all((".lora_" in name) == bool(lora_rank) and w.any() for name, w in of_backbone.items())
    assert not any("lora" in name for name in load_file(tmp_path / "model/weights.safetensors"))


def test_the_cache_changes_nothing(planted, models, tiny_with, tmp_path):
    for name, cache_gb in (("cached", 1.0), ("computed", 0.0)):
        flags = tiny_with(**SGD, trainable_layers=1, lora_rank=2, max_steps=3, cache_gb=cache_gb)
        bigfair("train", planted, "--out", tmp_path / name, *flags, "--backbone", models / "llama")
    assert_same_run(tmp_path / "computed", tmp_path / "cached", tolerance=1e-5)


@pytest.mark.slow
def test_with_lora_two_ranks_equal_one(planted, models, tiny_with, tmp_path):
    commands, cases = [], [("llama", 2), ("llama", 3), ("deberta-v2", 3)]
    for kind, stage in cases:
        flags = tiny_with(**SGD, trainable_layers=2, lora_rank=4, max_steps=3, eval_every=3)
        train = ["train", planted, *flags, "--backbone", models / kind, "--out"]
        bigfair(*train, tmp_path / kind)
        commands.append([*train, tmp_path / f"{kind}-{stage}", "--zero-stage", stage])
    on_ranks(2, tmp_path, commands)
    for kind, stage in cases:
        assert_same_run(tmp_path / f"{kind}-{stage}", tmp_path / kind, tolerance=5e-5)


@pytest.mark.slow
def test_with_lora_a_killed_run_resumes_to_the_same_bits(planted, models, tiny_with, tmp_path):
    flags = tiny_with(
        trainable_layers=2, lora_rank=4, max_steps=60, eval_every=10, precision="fp16"
    )
    train = ["train", planted, *flags, "--backbone", models / "gpt2", "--out"]
    job = start(sys.executable, "-m", "bigfair.cli", *train, tmp_path / "killed")
    wait_for(lambda: logged_steps(tmp_path / "killed") > 12)
    job.kill()
    finish(job, status=-9)
    told = bigfair(*train, tmp_path / "killed").err
    assert "Resuming" in told and "from step 0" not in told
    bigfair(*train, tmp_path / "whole")
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def test_a_model_is_checked_before_anyone_is_sent_to_tokenize(planted, tiny, tmp_path):
    generated_backbone(tmp_path / "model", "llama")
    (tmp_path / "model/vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\nother")
    train = ["train", planted, "--out", tmp_path / "run", *tiny, "--backbone", tmp_path / "model"]
    assert "bigfair etl tokenize" in refused(*train)
    assert "--trainable-layers 2" in refused(*train, "--lora-rank", 4, "--trainable-layers", 0)
    (tmp_path / "model/model.safetensors").unlink()
    assert "no model.safetensors" in refused(*train)


def kept_and_planned(name, dtype):
    """Bytes for each token, with LoRA on all layers."""
    backbone = load_backbone(name, lora=True)
    shape = backbone.shape
    architecture = Architecture(
        model="plm-nr",
        attention_heads=4,
        backbone=shape,
        trainable_layers=shape.layers,
        lora_rank=8,
    )
    encoder = build_network(architecture, dropout=0.2).news
    backbone.fill(halves_in(encoder)[0])
    encoder.to(dtype)
    titles, _ = pack(Ragged(np.arange(64) % 50 + 5, np.full(4, 16)), np.arange(4))
    kept = bytes_kept_by(encoder, titles) / titles.token_ids.numel()
    return kept, bytes_per_token(architecture, dtype)


def test_the_memory_plan_bounds_what_a_decoder_keeps(tmp_path):
    generated_backbone(tmp_path, "llama", hidden_size=128, intermediate_size=512)
    kept, planned = kept_and_planned(str(tmp_path), torch.float16)
    assert 0.5 * planned < kept <= planned


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_the_memory_plan_covers_what_a_real_model_keeps(name):
    kept, planned = kept_and_planned(name, torch.float16)
    print(name, kept, planned)
    assert 0.5 * planned < kept <= 1.05 * planned


def test_a_billion_parameters_with_lora_are_planned_to_fit_32_gb(monkeypatch):
    card = SimpleNamespace(total_memory=32 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    sizes = {"vocabulary": 128_256, "size": 2_048, "heads": 32, "inner_size": 8_192, "layers": 16}
    architecture = Architecture(
        model="plm-nr",
        attention_heads=16,
        backbone=StockShape(config={}, **sizes),
        trainable_layers=16,
        lora_rank=16,
    )
    taken = sum(gigabytes_needed(1_236e6, 25e6, 0, torch.float16).values())
    plan = plan_memory(architecture, torch.device("cuda"), torch.float16, MemorySettings(), taken)
    print(bytes_per_token(architecture, torch.float16), plan, taken)
    assert plan.micro_batch_tokens <= plan.kept_tokens
    assert taken + plan.activation_gb == pytest.approx(23.2, abs=0.1)  # as the manual works it out


@pytest.fixture(scope="module")
def some_of_mind(tmp_path_factory):
    """Its first 12 impressions, and their news: to export all of that would take an hour."""
    source, folder = real_data("mind-sample") / "train", tmp_path_factory.mktemp("mind")
    rows = (source / "behaviors.tsv").read_text().splitlines(keepends=True)[:12]
    named = {word.split("-")[0] for row in rows for word in row.split()}
    with open(source / "news.tsv", encoding="utf-8") as lines:
        news = [line for line in lines if line.partition("\t")[0] in named]
    logs = mind_folder(folder / "logs", "".join(rows), "".join(news))
    tokenizers = [f"--tokenizer={name}" for name in REAL]
    bigfair("etl", "mind", "--train", logs, "--test", logs, "--out", folder / "out", *tokenizers)
    return folder / "out"


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_real_model_trains_with_lora_exports_and_recommends(some_of_mind, tmp_path, name):
    flags = ["--trainable-layers", 2, "--lora-rank", 8, "--batch-size", 4, "--max-steps", 2]
    bigfair(
        "train",
        some_of_mind,
        "--out",
        tmp_path / "run",
        "--backbone",
        name,
        *flags,
        "--eval-every",
        2,
    )
    bigfair("export", tmp_path / "run", "--out", tmp_path / "model")
    assert_export_scores_as_its_run(Run.open(tmp_path / "run"), tmp_path / "model")
    read = pq.read_table(tmp_path / "model/news.parquet")["news_id"][0]
    best = bigfair("recommend", tmp_path / "model", "--history", read, "--json").json()
    assert len({each["score"] for each in best["recommendations"]}) == 10

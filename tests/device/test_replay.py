"""`--compile` against the plain step: to the bit on a CPU, and up to rounding on a GPU."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch

from bigfair.model.titles import PackedTitles
from bigfair.train import loop
from bigfair.train.loop import Trainer
from bigfair.train.replay import RecordedStep
from grids import slow
from support import assert_same_run, bigfair, config_of, generated_backbone, logged, on_ranks

ON_GPU = torch.cuda.is_available()
# An epoch's last batch has one sample fewer, so a plain step comes between the replayed ones.
USUAL = {"dropout": 0.2, "batch_size": 23, "epochs": 3, "lr": 3e-4, "precision": "fp32"}
OVERFLOWING = {"precision": "fp16", "deepspeed_config": "overflowing.json"}
BRANCHING = """
from bigfair.model.plugin import register_loss
register_loss("branching", lambda p: p.teacher.mean() if p.clicks.any() else p.users.sum())
"""


@pytest.fixture(autouse=True)
def a_loss_scale_that_is_too_high(in_a_copy_of_the_stored_files):
    scaler = {"initial_scale_power": 20, "hysteresis": 1}
    Path("overflowing.json").write_text(json.dumps({"fp16": scaler}))


@pytest.fixture
def replays(monkeypatch):
    """The number of each step that was replayed."""
    numbers, replay = [], RecordedStep.__call__

    def counted(recorded, bundle, number):
        numbers.append(number)
        return replay(recorded, bundle, number)

    monkeypatch.setattr(RecordedStep, "__call__", counted)
    return numbers


def command(case, out, **settings):
    flag = "--no-compile" if out.startswith("plain") else "--compile"
    return ["train", "dataset", "--config", config_of(case, **USUAL | settings), flag, "--out", out]


def assert_as_plain(run, plain="plain"):
    assert logged(run, "click_loss") == pytest.approx(logged(plain, "click_loss"), abs=5e-3)
    assert logged(run, "overflows") == logged(plain, "overflows")
    if not ON_GPU:
        assert_same_run(Path(run), Path(plain))


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("plm-nr", {"zero_stage": 1, "micro_batch_tokens": 512, "weight_decay": 0.1}),
        ("plm-nr", {"zero_stage": 2, **OVERFLOWING}),
        ("plm-nr", {"zero_stage": 0, "trainable_layers": 1, "user_encoder": "miner"}),
        slow("plm-nr", {"zero_stage": 1, **OVERFLOWING}),
        slow("plm-nr", {"zero_stage": 0, **OVERFLOWING}),
        slow("plm-nr", {"zero_stage": 2, "user_encoder": "fastformer", "cosine_scale": 6.0}),
        slow("plm-nr", {"backbone": "llama", "lora_rank": 4, "trainable_layers": 2}),
        slow("naml", {}),
        slow("lstur", {}),
        slow("nrms", {}),
    ],
)
def test_replayed_steps_train_as_plain_ones(replays, case, settings):
    generated_backbone(Path("llama"), "llama", Path("bert/vocab.txt"))
    assert "Replaying the step" in bigfair(*command(case, "replayed", **settings)).err
    steps = len(logged("replayed", "click_loss"))
    assert steps / 2 <= len(replays) < steps
    bigfair(*command(case, "plain", **settings))
    assert_as_plain("replayed")
    if "deepspeed_config" in settings:
        assert 0 < logged("replayed", "overflows")[-1] < steps - 2


@pytest.fixture
def engines(monkeypatch):
    """For each engine, whether it was set up for a replayed step, and so without ZeRO's overlap."""
    set_up, engine = [], loop.Engine
    monkeypatch.setattr(loop, "Engine", lambda *a: set_up.append(a[1].compile) or engine(*a))
    return set_up


@pytest.mark.slow
def test_a_replayed_run_resumes_to_an_unbroken_plain_one(monkeypatch, replays):
    settings, take_step = {"warmup": 0.3, **OVERFLOWING}, Trainer.take_step

    def stopped_after_seven(trainer):
        if trainer.progress.step == 6:
            os.kill(os.getpid(), signal.SIGTERM)
        return take_step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "take_step", stopped_after_seven)
        bigfair(*command("plm-nr", "replayed", **settings), status=1)
    assert "from step 7" in bigfair(*command("plm-nr", "replayed", **settings)).err
    assert min(replays) < 7 < max(replays)
    bigfair(*command("plm-nr", "plain", **settings))
    assert_as_plain("replayed")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_two_ranks_replay_as_they_train_plainly(tmp_path):
    cases = [{"zero_stage": stage, **more} for stage in (1, 2) for more in ({}, OVERFLOWING)]
    commands = [
        command("plm-nr", f"{way}-{number}", **settings)
        for number, settings in enumerate(cases)
        for way in ("plain", "replayed")
    ]
    assert on_ranks(2, tmp_path, commands).err.count("Replaying the step") == len(cases)
    for number in range(len(cases)):
        assert_as_plain(f"replayed-{number}", f"plain-{number}")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_two_ranks_that_cannot_record_train_plainly(tmp_path):
    Path("term.py").write_text(BRANCHING)
    settings = {"zero_stage": 2, "loss_terms.branching": 0.1, **OVERFLOWING}
    commands = [
        [*command("nrms", way, **settings), "--plugin", "term.py"] for way in ("plain", "refused")
    ]
    assert "cannot be recorded" in on_ranks(2, tmp_path, commands).err
    assert_as_plain("refused")


def test_a_graph_that_froze_its_mask_is_caught(monkeypatch, replays, engines):
    record = RecordedStep.__init__

    def with_a_stale_mask(*arguments):
        like = arguments[3].content.micro_batches[0].titles
        stale = torch.ones_like(like.attention_mask, device="cuda" if ON_GPU else "cpu")
        with monkeypatch.context() as patch:
            patch.setattr(PackedTitles, "attention_mask", stale)
            record(*arguments)

    monkeypatch.setattr(RecordedStep, "__init__", with_a_stale_mask)
    told = bigfair(*command("plm-nr", "caught")).err
    assert "differs from the plain one" in told and "goes on with the plain step" in told
    assert not replays and engines == [True, False]
    bigfair(*command("plm-nr", "plain"))
    assert_as_plain("caught")


def test_a_plugin_that_reads_from_the_device_trains_plainly():
    Path("term.py").write_text(BRANCHING)
    told = {}
    for name in ("refused", "plain"):
        words = command("nrms", name, **{"loss_terms.branching": 0.1})
        told[name] = bigfair(*words, "--plugin", "term.py").err
    assert "cannot be recorded" in told["refused"] and "replayed" not in told["plain"]
    assert_as_plain("refused")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"zero_stage": 3}, "ZeRO 3"),
        ({"activation_gb": 0.0}, "activation_gb"),
        ({"trainable_layers": 1, "cache_gb": 0.0}, "cache_gb"),
    ],
)
def test_a_run_that_cannot_be_replayed_says_why(replays, engines, settings, cause):
    told = bigfair(*command("plm-nr", "run", max_steps=1, **settings)).err
    assert cause in told.partition("is not replayed, since")[2] and not replays
    assert engines == [False]

"""Updating the news encoder once a window, against the exact path and a plain reference."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from bigfair.model.registry import build_network
from bigfair.store import Dataset
from bigfair.store.run import Run
from bigfair.train.data.batches import Batcher
from bigfair.train.data.samples import HistoryDropout
from bigfair.train.data.shapes import fit_shapes
from bigfair.train.data.stream import SampleStream
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.loop import Schedule
from bigfair.train.settings import TrainSettings
from bigfair.train.state.first_weights import backbone_for, from_backbone
from bigfair.train.state.runs import settings_of, titles_for
from bigfair.train.step.forward import ExactStep, LossHead, TitlePass
from grids import slow
from support import assert_same_run, bigfair, finish, logged_steps, losses_of, start, wait_for

SGD = {"optimizer": "sgd", "lr": 0.05, "clip_norm": 0.0, "dropout": 0.0, "projection_size": 8}


def last_weights(run):
    run = Run.open(run)
    return load_file(run.weights(run.steps()[-1]).path)


@pytest.mark.parametrize(
    "settings",
    [{}, SGD, {"trainable_layers": 1, "micro_batch_tokens": 256, "activation_gb": 0.0}],
    ids=["adam with dropout", "sgd", "frozen and recomputed"],
)
def test_a_window_of_one_step_equals_the_exact_path(dataset, tiny_with, tmp_path, settings):
    for name, window in (("exact", 0), ("windowed", 8)):
        flags = tiny_with(**settings | {"clip_norm": 0.0, "max_steps": 12, "window": window})
        bigfair("train", dataset, *flags, "--out", tmp_path / name)
    assert_same_run(tmp_path / "windowed", tmp_path / "exact", tolerance=1e-6)


def start_of(run):
    settings = settings_of(run)
    return from_backbone(settings, backbone_for(settings), titles_for(run, run.dataset()))


def test_a_window_equals_whole_backward_passes_with_the_encoder_held(dataset, tiny_with, tmp_path):
    flags = tiny_with(**SGD, window=24, max_steps=7, group_by_user=True)
    bigfair("train", dataset, *flags, "--out", tmp_path / "run")
    run, opened = Run.open(tmp_path / "run"), Dataset.open(dataset)
    titles, begun = titles_for(run, opened), start_of(run)
    network = build_network(begun.architecture, 0.0)
    network.load_state_dict(begun.weights)
    alone, roomy = Ranks(0, 1, torch.device("cpu"), None), 10**6
    model = ExactStep(TitlePass(network.news, None, alone, roomy, 0), LossHead(network.user, 0))
    stream = SampleStream(opened, titles.has_article, 8, HistoryDropout(0.5), 0, group_by_user=True)
    for step, samples in enumerate(stream.batches(0, 7), 1):
        shapes = fit_shapes([[samples]], titles.tokens.lengths, 1, roomy)
        model(Batcher(titles, shapes, True).window([samples]), step).sum().backward()
        for name, weight in network.named_parameters():
            stepwise = name.startswith(("user.", "news.projection."))
            if stepwise or step in (3, 6, 7):
                weight.data -= 0.05 * weight.grad
                weight.grad = None
    trained = last_weights(tmp_path / "run")
    torch.testing.assert_close(trained, network.state_dict(), rtol=0, atol=1e-5)
    moved = "news.transformer.layers.0.inner.weight"
    assert (trained[moved] - begun.weights[moved]).abs().max() > 1e-4


@pytest.mark.parametrize("stage", [0, slow(1), 2, slow(3)])
def test_fp16_windows_have_the_scale_of_fp32s(dataset, tiny_with, tmp_path, stage):
    train = ["train", dataset, *tiny_with(**SGD, window=16, max_steps=4), "--zero-stage", stage]
    for precision in ("fp16", "fp32"):
        bigfair(*train, "--precision", precision, "--out", tmp_path / precision)
    half, full = (last_weights(tmp_path / name) for name in ("fp16", "fp32"))
    torch.testing.assert_close(half, full, rtol=0, atol=3e-3)


def test_an_overflow_does_not_cost_the_encoder_its_window(dataset, tiny_with, tmp_path):
    (tmp_path / "fp16.json").write_text('{"fp16": {"enabled": true, "initial_scale_power": 24}}')
    flags = [*tiny_with(window=160, max_steps=20), "--deepspeed-config", tmp_path / "fp16.json"]
    bigfair("train", dataset, *flags, "--zero-stage", 2, "--out", tmp_path / "run")
    assert 0 < losses_of(tmp_path / "run")[0]["overflows"] < 20
    name = "news.transformer.layers.0.inner.weight"
    begun = start_of(Run.open(tmp_path / "run")).weights[name]
    assert (last_weights(tmp_path / "run")[name] - begun).abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_fast_preset_resumes_exactly(dataset, tiny_with, tmp_path, precision):
    flags = tiny_with(window=40, max_steps=120, eval_every=52, precision=precision)
    # Popularity gives Adam a second group of parameters, whose moments must come back too.
    train = ["train", dataset, "--preset", "fast", *flags, "--popularity", "--zero-stage", 2]
    job = start("bigfair", *train, "--out", tmp_path / "broken")
    wait_for(lambda: logged_steps(tmp_path / "broken") > 3)
    job.terminate()
    assert "is saved" in finish(job, status=1).err
    assert "from step 0" not in bigfair(*train, "--out", tmp_path / "broken").err
    bigfair(*train, "--out", tmp_path / "unbroken")
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_windows_end_at_each_validation_whatever_the_step_they_start_from():
    settings = TrainSettings(batch_size=10, window=45, eval_every=10, max_steps=25)
    schedule = Schedule.of(settings, 100, settings.window_steps)
    assert [len(each) for _, each in schedule.windows(iter(range(25)), 0)] == [
        4,
        4,
        2,
        4,
        4,
        2,
        4,
        1,
    ]
    resumed = [(first, len(each)) for first, each in schedule.windows(iter(range(11)), 14)]
    assert resumed == [(15, 4), (19, 2), (21, 4), (25, 1)]
    assert Schedule.of(TrainSettings(), 700, window=64).validate_every == 192


def test_grouping_keeps_a_users_clicks_together_and_loses_no_sample(dataset):
    opened = Dataset.open(dataset)
    users = np.array(opened.samples().to_table()["user_id"].to_pylist())

    def epoch(grouped):
        stream = SampleStream(
            opened, np.ones(600, bool), 50, HistoryDropout(0.5), 0, group_by_user=grouped
        )
        return np.concatenate([each.numbers for each in stream.batches(0, stream.steps_per_epoch)])

    def neighbours(order):
        return (users[order][1:] == users[order][:-1]).sum()

    stored, grouped = np.arange(len(users)), epoch(True)
    assert sorted(grouped) == list(stored) != list(grouped)
    assert neighbours(grouped) > 0.95 * neighbours(stored) > 20 * neighbours(epoch(False))


def test_a_kept_cache_serves_another_seed_and_changes_no_result(dataset, tiny_with, tmp_path):
    settings, folder = {"trainable_layers": 1, "epochs": 1, "batch_size": 512}, tmp_path / "cache"
    keeping = ["train", dataset, *tiny_with(**settings, cache_folder=str(folder))]
    bigfair(*keeping, "--seed", 1, "--out", tmp_path / "first")
    [file] = folder.iterdir()
    written = file.stat().st_mtime_ns
    bigfair(*keeping, "--out", tmp_path / "second")
    assert [each.stat().st_mtime_ns for each in folder.iterdir()] == [written]
    bigfair("train", dataset, *tiny_with(**settings), "--out", tmp_path / "alone")
    assert_same_run(tmp_path / "second", tmp_path / "alone")

    file.write_bytes(file.read_bytes()[:-100])
    shutil.rmtree(tmp_path / "second")
    bigfair(*keeping, "--out", tmp_path / "second")
    assert_same_run(tmp_path / "second", tmp_path / "alone")

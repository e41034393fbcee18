"""The optimizer, against torch's own on whole weights, and the frozen layers' cache on disk."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import get_linear_schedule_with_warmup

from bigfair.model.registry import build_network
from bigfair.store import Dataset
from bigfair.store.run import Run
from bigfair.train.data.batches import Batcher, fit_shapes
from bigfair.train.data.stream import SampleStream
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.loop import Schedule
from bigfair.train.presets import settings_of
from bigfair.train.runs import titles_for
from bigfair.train.start import backbone_for, from_backbone
from bigfair.train.step import Step
from grids import slow
from support import assert_same_run, bigfair


@pytest.mark.parametrize("stage", [0, slow(1), 2, slow(3)])
def test_warmup_and_decay_give_the_weights_of_a_plain_loop(dataset, tiny_with, tmp_path, stage):
    settings = tiny_with(dropout=0.0, clip_norm=0.0, max_steps=10, zero_stage=stage)
    flags = ["--warmup", 0.3, "--weight-decay", 5, "--out", tmp_path / "run"]
    bigfair("train", dataset, *settings, *flags)

    run, opened = Run.open(tmp_path / "run"), Dataset.open(dataset)
    titles, settings = titles_for(run, opened), settings_of(run)
    begun = from_backbone(settings, backbone_for(settings), titles)
    network, roomy = build_network(begun.architecture, 0.0), 10**6
    network.load_state_dict(begun.weights)
    groups = [
        {"params": [w for w in network.parameters() if w.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 5.0), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3)
    schedule = get_linear_schedule_with_warmup(optimizer, 3, 11)
    optimizer.step()  # with no gradient yet, since the schedule begins at a rate of 0
    alone = Ranks(0, 1, torch.device("cpu"))
    step = Step(network, settings, alone, None, roomy)
    stream = SampleStream(opened, titles.has_article, settings)
    for number, samples in enumerate(stream.batches(0, 10), 1):
        schedule.step()
        shapes = fit_shapes([samples], titles.tokens.lengths, 1, roomy)
        step(Batcher(titles, shapes, True).batch(samples), number).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    trained, expected = load_file(run.weights(10).path), network.state_dict()
    # Softmax ignores the keys' bias. Its gradient is rounding noise, which Adam follows.
    for name in (name for name in expected if not name.endswith("query_key_value.bias")):
        torch.testing.assert_close(trained[name], expected[name], rtol=0, atol=1e-4, msg=name)


def test_the_rate_is_constant_without_a_warmup_and_never_zero_with_one():
    assert {Schedule(9, 9).rate_factor(step) for step in range(1, 10)} == {1}
    assert [Schedule(5, 5, 0.4).rate_factor(n) for n in range(1, 6)] == [0.5, 1, 0.75, 0.5, 0.25]
    assert Schedule(1, 1, 0.01).rate_factor(1) == Schedule(1, 1, 0.99).rate_factor(1) == 1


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

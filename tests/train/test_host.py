"""What a step asks of the host: few calls, and no read from the device."""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BertConfig, BertModel

from bigfair.model.registry import BUILT_IN, build_network, register_loss
from bigfair.store.location import Location
from bigfair.train.data.batches import map_tensors
from bigfair.train.distributed.engine import build_optimizer, clip_or_skip_next_step
from bigfair.train.distributed.flat_weights import FlatWeights
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.job import open_trainer
from bigfair.train.presets import resolve_settings
from bigfair.train.runs import architecture_of
from bigfair.train.step import Step
from support import stored_training


@pytest.fixture(autouse=True)
def in_a_copy_of_the_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_training(tmp_path))


class Calls(TorchDispatchMode):
    """Counts operators, views left out, and notes which file asked for each scalar."""

    def __init__(self):
        super().__init__()
        self.count, self.readers = 0, []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.count += not operator.is_view
        if operator is torch.ops.aten._local_scalar_dense.default:
            frame = sys._getframe(1)
            while "/torch/" in frame.f_code.co_filename:
                frame = frame.f_back
            self.readers.append(Path(frame.f_code.co_filename))
        return operator(*arguments, **(keywords or {}))


@contextmanager
def trainer_of(case, **flags):
    settings = resolve_settings(None, Path(f"settings/{case}.toml"), flags)
    with open_trainer("dataset", Location.of("run"), settings) as trainer:
        yield trainer


def test_a_step_of_twelve_layers_makes_few_calls_and_only_deepspeed_reads():
    shutil.copytree("bert", "deep")
    BertModel(BertConfig.from_pretrained("bert", num_hidden_layers=12)).save_pretrained("deep")
    flags = {"backbone": "deep", "trainable_layers": 12, "popularity": False}
    flags |= {"precision": "fp16", "zero_stage": 2, "micro_batch_tokens": 65_536, "batch_size": 4}
    flags |= {"epochs": 9, "max_steps": 100, "eval_every": 100, "log_every": 100, "lr": 1e-5}
    with trainer_of("plm-nr", **flags) as trainer:
        trainer.take_step()
        with Calls() as calls:
            trainer.take_step()
    print(f"{calls.count:,} calls a step, and {len(calls.readers)} reads")
    assert 300 < calls.count <= 800
    assert 0 < len(calls.readers) <= 2
    assert all("deepspeed" in file.parts for file in calls.readers)


def take_on_fake_tensors(case, **flags):
    """With dropout and recomputing, on a device that holds no values at all.

    It is all of a step that is ours. DeepSpeed itself cannot start on fake tensors.
    """
    flags |= {"dropout": 0.2, "cosine_scale": 6.0, "micro_batch_tokens": 512, "cache_gb": 1e-4}
    with trainer_of(case, **flags) as trainer:
        bundle, settings, cache = next(trainer.bundles), trainer.settings, trainer.model.cache
        architecture = architecture_of(trainer.run)
    device = torch.device("meta")
    network = build_network(architecture, settings.dropout)
    if cache:
        assert any(piece.misses for piece in bundle.content.micro_batches)
        cache._states, cache._frozen = cache._states.to(device), architecture.frozen().to(device)
    step = Step(network, settings, Ranks(0, 1, device), cache, 0, torch.float16)
    weights = FlatWeights(network, device, torch.float16)
    optimizer, batch = build_optimizer(weights, settings), bundle.to(device)
    assert len(batch.micro_batches) > 1
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        weights.attach_views()
        losses = step(map_tensors(fake.from_tensor, batch), 1)
        losses.sum().backward()
        return losses, clip_or_skip_next_step(optimizer, clip_norm=1.0)


@pytest.mark.parametrize(
    ("case", "flags"), [*((case, {}) for case in BUILT_IN), ("plm-nr", {"trainable_layers": 1})]
)
def test_our_part_of_a_step_runs_on_fake_tensors(case, flags):
    losses, applied = take_on_fake_tensors(case, **flags)
    assert losses.shape == (3 if case == "plm-nr" else 2,)
    assert applied.is_meta


def test_a_read_does_fail_on_fake_tensors():
    register_loss("reads", lambda prediction: prediction.teacher.mean() * int(prediction.clicks[0]))
    with pytest.raises(DataDependentOutputException):
        take_on_fake_tensors("nrms", loss_terms={"reads": 1.0})

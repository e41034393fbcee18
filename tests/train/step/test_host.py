"""What a step asks of the host: few calls, and no read from the device."""

import shutil
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BertConfig, BertModel

from bigfair.model.registry import BUILT_IN, build_network, register_loss
from bigfair.store.location import Location
from bigfair.train.data.transfer import map_tensors
from bigfair.train.distributed.engine import build_optimizer, clip_or_skip_next_step
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.job import open_trainer
from bigfair.train.presets import resolve_settings
from bigfair.train.state.runs import architecture_of
from bigfair.train.step.learner import StepModules, take_exact_step, take_window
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


@pytest.mark.parametrize(
    ("case", "flags", "most"),
    [
        ("plm-nr", {"popularity": False}, 1_100),
        ("fast", {"window": 32 * 4, "backward_share": 1.0}, 220),
    ],
)
def test_a_step_of_twelve_layers_makes_few_calls_and_only_deepspeed_reads(case, flags, most):
    shutil.copytree("bert", "deep")
    BertModel(BertConfig.from_pretrained("bert", num_hidden_layers=12)).save_pretrained("deep")
    flags = flags | {"backbone": "deep", "trainable_layers": 12, "popularity": False}
    flags |= {"precision": "fp16", "zero_stage": 2, "micro_batch_tokens": 65_536, "batch_size": 4}
    flags |= {"epochs": 9, "max_steps": 100, "eval_every": 100, "log_every": 100, "lr": 1e-5}
    with trainer_of(case, **flags) as trainer:
        trainer.take_window()
        with Calls() as calls:
            window = trainer.take_window()
    per_step = calls.count / len(window.batches)
    print(f"{per_step:,.0f} calls a step, and {len(calls.readers)} reads a window")
    assert len(window.batches) == (32 if case == "fast" else 1)
    assert most / 3 < per_step <= most
    assert 0 < len(calls.readers) <= 5
    assert all("deepspeed" in file.parts for file in calls.readers)


class PlainEngine:
    """All of `Engine.update` that is ours. DeepSpeed itself cannot start on fake tensors."""

    scales_loss = False

    def __init__(self, module, settings):
        self.module, self.optimizer = module, build_optimizer(module, settings)

    def __call__(self, *inputs):
        return self.module(*inputs)

    def update(self, loss):
        loss.backward()
        self.module.drop_views()
        applied = clip_or_skip_next_step(self.optimizer, clip_norm=1.0)
        self.optimizer.zero_grad()
        return applied


def take_on_fake_tensors(case, **flags):
    """With dropout and recomputing, on a device that holds no values at all."""
    flags |= {"dropout": 0.2, "cold_weight": 2.0, "micro_batch_tokens": 512, "cache_gb": 1e-4}
    with trainer_of(case, **flags) as trainer:
        bundle, settings, cache = next(trainer.bundles), trainer.settings, trainer.encoding.cache
        architecture = architecture_of(trainer.run)
    device = torch.device("meta")
    network = build_network(architecture, settings.dropout)
    if cache:
        assert any(piece.lookup.misses for piece in bundle.content.micro_batches)
        cache._states, cache._frozen = cache._states.to(device), architecture.frozen().to(device)
    modules = StepModules.of(network, cache, Ranks(0, 1, device, None), 0, torch.float16, settings)
    engines = [PlainEngine(each, settings) for each in reversed(modules.flat_weights)]
    take = partial(take_window if modules.encoder else take_exact_step, *engines)
    window = bundle.to(device)
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        return take(map_tensors(fake.from_tensor, window), 1), window


@pytest.mark.parametrize(
    ("case", "share"), [*((case, 1.0) for case in BUILT_IN), ("fast", 1.0), ("plm-nr", 0.9)]
)
def test_our_part_of_a_step_runs_on_fake_tensors(case, share):
    outcome, window = take_on_fake_tensors(case, backward_share=share)
    assert len(window.micro_batches) > 1
    assert outcome.losses.shape == (len(window.batches), 3 if case in ("plm-nr", "fast") else 2)
    assert outcome.applied.is_meta


def test_a_read_does_fail_on_fake_tensors():
    register_loss("reads", lambda prediction: prediction.teacher.mean() * int(prediction.clicks[0]))
    with pytest.raises(DataDependentOutputException):
        take_on_fake_tensors("nrms", loss_terms={"reads": 1.0})

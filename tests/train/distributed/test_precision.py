"""Half precision through DeepSpeed's real loss scaler, and the files that configure it."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from bigfair.core.errors import InputError
from bigfair.model.registry import register_loss
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.train.distributed.devices import refuse_undrivable
from bigfair.train.distributed.engine import deepspeed_config, require_savable
from bigfair.train.settings import TrainSettings
from bigfair.train.states import States
from grids import grid, slow
from support import assert_same_run, bigfair, logged, refused

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
STEPS = ["--max-steps", 20, "--dropout", 0]


def deepspeed_file(folder, **config):
    (folder / "deepspeed.json").write_text(json.dumps(config))
    return ["--deepspeed-config", folder / "deepspeed.json"]


@pytest.fixture(scope="module")
def fp32(tmp_path_factory, dataset, tiny):
    run = tmp_path_factory.mktemp("fp32") / "run"
    bigfair("train", dataset, *tiny, *STEPS, "--out", run)
    return run


@pytest.mark.parametrize("stage", range(4))
def test_fp16_gradients_have_the_scale_of_fp32s(dataset, tiny_with, tmp_path, stage):
    train = ["train", dataset, *tiny_with(optimizer="sgd", lr=0.1, clip_norm=0.0, dropout=0.0)]
    for precision in ("fp16", "fp32"):
        flags = ["--precision", precision, "--zero-stage", stage, "--max-steps", 1]
        bigfair(*train, *flags, "--out", tmp_path / precision)
    half, full = (
        load_file(tmp_path / p / "checkpoints/step-1.safetensors") for p in ("fp16", "fp32")
    )
    torch.testing.assert_close(half, full, rtol=0, atol=2e-3)


def test_a_deepspeed_that_scales_the_loss_itself_is_refused(dataset, tiny, tmp_path, monkeypatch):
    from deepspeed import DeepSpeedEngine

    backward = DeepSpeedEngine.backward
    monkeypatch.setattr(
        DeepSpeedEngine, "backward", lambda self, loss, **how: backward(self, 8 * loss, **how)
    )
    flags = ["--precision", "fp16", "--zero-stage", 0, "--max-steps", 1]
    assert "under ZeRO 0 by" in refused("train", dataset, *tiny, *flags, "--out", tmp_path / "run")


def test_an_optimizer_whose_state_cannot_be_saved_is_refused():
    with pytest.raises(InputError, match="has no fp32_partitioned_groups_flat"):
        require_savable(torch.optim.SGD([torch.zeros(1)]), stage=3)


def test_zero_3_leaves_later_runs_of_the_process_as_they_were(dataset, tiny, tmp_path):
    train = ["train", dataset, *tiny, "--precision", "fp16", "--max-steps", 1]
    bigfair(*train, "--zero-stage", 3, "--out", tmp_path / "run")
    assert torch.nn.functional.linear is torch._C._nn.linear


@pytest.mark.parametrize("stage", [0, slow(1), 2, slow(3)])
def test_fp16_recovers_from_overflows_and_counts_them(dataset, tiny, tmp_path, stage):
    file = deepspeed_file(tmp_path, fp16={"enabled": True, "initial_scale_power": 24})
    bigfair("train", dataset, *tiny, *STEPS, *file, "--zero-stage", stage, "--out", tmp_path / "r")
    overflows, scales = (logged(tmp_path / "r", name) for name in ("overflows", "loss_scale"))
    assert overflows[:3] == [1, 2, 3]
    assert overflows[-3] == overflows[-1]
    assert scales[-1] < 2**21


@pytest.mark.parametrize(
    ("precision", "stage"),
    grid(["fp32", "bf16"], range(4), quick=[("fp32", 0), ("bf16", 1), ("fp32", 2), ("bf16", 3)]),
)
def test_a_step_that_is_not_finite_is_skipped_and_counted(
    dataset, tiny_with, tmp_path, precision, stage
):
    factors = iter([1.0, math.nan, 1.0, 1.0])
    register_loss("spoiled", lambda prediction: next(factors) * prediction.teacher.mean())
    config = tiny_with(max_steps=4, precision=precision, zero_stage=stage)
    with config[1].open("a") as file:
        file.write("loss_terms = { spoiled = 0.01 }\n")
    bigfair("train", dataset, *config, "--out", tmp_path / "run")
    assert logged(tmp_path / "run", "overflows") == [0, 1, 1, 1]
    assert math.isfinite(logged(tmp_path / "run", "click_loss")[-1])


def test_empty_histories_stay_finite_in_fp16(dataset, tiny, tmp_path):
    assert 0 in Dataset.open(dataset).samples().to_table()["history_length"].to_pylist()
    flags = ["--precision", "fp16", "--zero-stage", 2, "--epochs", 1, "--batch-size", 256]
    bigfair("train", dataset, *tiny, *flags, "--trainable-layers", 0, "--out", tmp_path)
    assert all(map(math.isfinite, logged(tmp_path, "click_loss")))
    assert logged(tmp_path, "overflows")[-1] == 0


@pytest.mark.parametrize("more", [[], ["--zero-stage", 2], ["--zero-stage", 3]])
@pytest.mark.parametrize("precision", ["fp32", slow("fp16"), slow("bf16")])
def test_a_loss_that_stays_non_finite_ends_the_run(dataset, tiny, tmp_path, precision, more):
    flags = ["--lr", 1e30, "--precision", precision, "--eval-every", 1000, "--batch-size", 2, *more]
    told = bigfair("train", dataset, *tiny, *flags, "--out", tmp_path, status=1).err
    assert "stayed non-finite" in told
    states = States(Location.of(tmp_path))
    _, state = states.load(states.newest_intact_step())
    assert all(tensor.isfinite().all() for tensor in state.weights.values())


@pytest.mark.parametrize("stage", [2, 3])
def test_optimizer_offload_changes_no_result(fp32, dataset, tiny, tmp_path, stage):
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}}
    file = deepspeed_file(tmp_path, zero_optimization=zero, train_batch_size="auto")
    told = bigfair("train", dataset, *tiny, *STEPS, *file, "--out", tmp_path / "run").err
    assert f"ZeRO {stage}" in told
    assert_same_run(tmp_path / "run", fp32, tolerance=1e-3)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"train_batch_size": 3}, "use --batch-size"),
        ({"zero_optimisation": {}}, "Did you mean zero_optimization?"),
        ({"zero_optimization": {"stag": 2}}, "DeepSpeed refuses it"),
    ],
)
def test_a_wrong_deepspeed_file_is_named(dataset, tiny, tmp_path, config, cause):
    file = deepspeed_file(tmp_path, **config)
    assert cause in refused("train", dataset, *tiny, *file, "--out", tmp_path / "run")


def test_auto_means_fp16_and_zero_2_on_a_gpu():
    config = deepspeed_config(TrainSettings(), torch.device("cuda"), ranks=1)
    assert (config["fp16"]["enabled"], config["zero_optimization"]["stage"]) == (True, 2)


@pytest.mark.parametrize("stage", [1, 2])
def test_zero_overlaps_communication_unless_the_file_says_no(tmp_path, stage):
    _, file = deepspeed_file(tmp_path, zero_optimization={"overlap_comm": False})
    for given, expected in ((None, True), (str(file), False)):
        settings = TrainSettings(deepspeed_config=given, zero_stage=stage)
        config = deepspeed_config(settings, torch.device("cpu"), ranks=2)
        assert config["zero_optimization"]["overlap_comm"] is expected


def test_a_v100_needs_the_cuda_12_6_build():
    refuse_undrivable("Tesla V100", (7, 0), CUDA_12_6)
    refuse_undrivable("L4", (8, 9), CUDA_13)
    with pytest.raises(InputError, match=r"(?s)no kernels for the Tesla V100.*cu126"):
        refuse_undrivable("Tesla V100", (7, 0), CUDA_13)

import sys
from pathlib import Path

import pytest
import torch

from support import (
    assert_losses_as_stored,
    assert_same_run,
    bigfair,
    finish,
    logged,
    logged_steps,
    on_ranks,
    start,
    stored_command,
    wait_for,
)

ON_GPU = torch.cuda.is_available()
# Over twenty steps of Adam at a high rate. A GPU adds up in another order than a CPU.
TOLERANCES = {"fp32": 1e-3 if ON_GPU else 2e-5, "fp16": 0.03, "bf16": 0.2}
MODELS = ["plm-nr", "naml", "lstur", "nrms"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("model", MODELS)
def test_every_model_gives_the_stored_losses(model, precision):
    told = bigfair(*stored_command(model, "run"), "--precision", precision).err
    assert f"1 × {'cuda' if ON_GPU else 'cpu'}, {precision}" in told
    assert_losses_as_stored("run", model, TOLERANCES[precision])


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", ["plm-nr", "fast"])
def test_every_precision_and_zero_stage_gives_the_stored_losses(case, precision, stage):
    if precision == "bf16" and ON_GPU and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU has no bf16")
    bigfair(*stored_command(case, "run"), "--precision", precision, "--zero-stage", stage)
    assert_losses_as_stored("run", case, TOLERANCES[precision])
    assert logged("run", "overflows")[-1] == 0
    assert set(logged("run", "loss_scale")) == {4096 if precision == "fp16" else 1}
    if precision != "fp32":
        assert logged("run", "click_loss") != pytest.approx(
            logged(f"unbroken/{case}", "click_loss"), abs=2e-5
        )


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_two_ranks_give_the_stored_losses_and_score(tmp_path):
    cases = [(case, stage) for case in ("plm-nr", "fast") for stage in range(4)]
    cases = [(*each, precision) for each in cases for precision in ("fp32", "fp16")]
    commands = [
        [*stored_command(case, f"run-{n}"), "--zero-stage", stage, "--precision", precision]
        for n, (case, stage, precision) in enumerate(cases)
    ]
    told = on_ranks(2, tmp_path, [*commands, ["score", "run-0"]])
    assert "are scored on test" in told.out
    for number, (case, _, precision) in enumerate(cases):
        assert_losses_as_stored(f"run-{number}", case, TOLERANCES[precision])


@pytest.mark.parametrize("case", ["plm-nr", "fast"])
def test_a_killed_run_resumes_to_an_unbroken_one(case):
    flags = ["--dropout", 0.1, "--epochs", 10, "--max-steps", 120, "--lr", 1e-4]
    flags += ["--precision", "fp32"]
    job = start(sys.executable, "-m", "bigfair.cli", *stored_command(case, "killed"), *flags)
    wait_for(lambda: logged_steps("killed") > 2 and Path("killed/checkpoints").is_dir())
    job.kill()
    finish(job, status=-9)
    told = bigfair(*stored_command(case, "killed"), *flags).err
    assert "Resuming" in told and "from step 0" not in told
    bigfair(*stored_command(case, "whole"), *flags)
    assert_same_run(Path("killed"), Path("whole"), tolerance=1e-3 if ON_GPU else 0.0)


@pytest.mark.parametrize("case", ["plm-nr", "fast"])
def test_a_compiled_run_gives_the_stored_losses_from_few_graphs(case):
    from torch._dynamo.utils import counters

    counters.clear()
    bigfair(*stored_command(case, "run"), "--compile", "--precision", "fp32")
    assert_losses_as_stored("run", case, 1e-3)
    # One for all layers and counts of rows, and the head's for full batches and for the short last.
    assert counters["stats"]["unique_graphs"] == 3


@pytest.mark.skipif(not ON_GPU, reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("case", ["plm-nr", "fast"])
def test_the_compiler_that_a_v100_gets_gives_the_stored_losses(case, monkeypatch):
    monkeypatch.setattr("bigfair.train.step.compiling._FIRST_GENERATION_WITH_TRITON", 1_000)
    bigfair(*stored_command(case, "run"), "--compile", "--precision", "fp16")
    assert_losses_as_stored("run", case, TOLERANCES["fp16"])

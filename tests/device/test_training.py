import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from bigfair.train.step import compiling
from grids import grid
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
V100_OPTIONS = partial(compiling.compiler_options, 7)
MODELS = ["plm-nr", "naml", "lstur", "nrms"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("model", MODELS)
def test_every_model_gives_the_stored_losses(model, precision):
    told = bigfair(*stored_command(model, "run"), "--precision", precision).err
    assert f"1 × {'cuda' if ON_GPU else 'cpu'}, {precision}" in told
    assert_losses_as_stored("run", model, TOLERANCES[precision])


@pytest.mark.parametrize(
    ("case", "precision", "stage"),
    grid(
        ["plm-nr", "fast"],
        TOLERANCES,
        range(4),
        quick=[
            ("plm-nr", "fp32", 3),
            ("plm-nr", "bf16", 1),
            ("fast", "fp32", 0),
            ("fast", "fp16", 2),
            ("fast", "bf16", 3),
        ],
    ),
)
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plm-nr", "fast"])
def test_a_compiled_run_gives_the_stored_losses_from_few_graphs(case):
    from torch._dynamo.utils import counters

    counters.clear()
    bigfair(*stored_command(case, "run"), "--compile", "--precision", "fp32")
    assert_losses_as_stored("run", case, 1e-3)
    # One for all layers and counts of rows, and one for the head.
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("like_a_v100", [False, True])
def test_compiling_changes_no_draw_of_dropout_in_any_shape(monkeypatch, like_a_v100):
    """An epoch's last batch here has one sample fewer than the rest, and a usual count of rows."""
    if like_a_v100:
        monkeypatch.setattr(compiling, "compiler_options", lambda _, replays: V100_OPTIONS(replays))
    elif not ON_GPU:
        pytest.skip("Inductor is slow on a CPU, where the test above runs it")
    # A CPU's own dropout draws otherwise than torch's, which the compiler takes.
    monkeypatch.setattr("bigfair.train.step.learner.use_kernels_for", lambda *_: None)
    flags = ["--dropout", 0.2, "--batch-size", 23, "--epochs", 4, "--precision", "fp16"]
    for name, more in (("plain", []), ("compiled", ["--compile"])):
        bigfair(*stored_command("plm-nr", name), *flags, *more)
    expected = logged("plain", "click_loss")
    assert logged("compiled", "click_loss") == pytest.approx(expected, abs=TOLERANCES["fp16"])

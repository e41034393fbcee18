"""Interrupted runs against unbroken ones."""

import os
import random
import resource
import shutil
import signal
import time
from collections import Counter

import psutil
import pytest
import torch
from safetensors.torch import load_file

from bigfair.store import Dataset
from bigfair.store.run import Run, default_step
from forked import forked
from grids import slow
from support import (
    assert_same_run,
    bigfair,
    finish,
    logged_steps,
    refused,
    start,
    wait_for,
)

STEPS = ["--max-steps", 24, "--eval-every", 8]


@pytest.fixture(scope="module")
def tiny(tiny, tmp_path_factory):
    """With a running mean, which a state must hold too."""
    config = tmp_path_factory.mktemp("config") / "mean.toml"
    config.write_text(f"average_weights = true\n{tiny[1].read_text()}")
    return ["--config", config, *tiny[2:]]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, dataset, tiny):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    bigfair("train", dataset, *tiny, *STEPS, "--out", run)
    return run


@pytest.fixture(scope="module")
def terminated(tmp_path_factory, dataset, tiny):
    """A run that got SIGTERM after its first checkpoint, and what a rival job was told meanwhile."""
    run = tmp_path_factory.mktemp("terminated") / "run"
    command = ["train", dataset, *tiny, *STEPS, "--out", run]
    job = forked(*command, errors=run.parent / "errors", pause_after=11)
    wait_for(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
    try:
        rival = refused(*command)
    finally:
        job.terminate()
        os.kill(job.pid, signal.SIGCONT)
    job.join()
    assert job.exitcode == 1
    return run, (run.parent / "errors").read_text(), rival


@pytest.fixture
def stopped(terminated, tmp_path):
    return shutil.copytree(terminated[0], tmp_path / "run")


def test_sigterm_saves_the_step_it_is_at(terminated, stopped, unbroken, dataset, tiny):
    step = logged_steps(stopped)
    assert f"state of step {step} is saved" in terminated[1]
    assert len(list((stopped / "states").iterdir())) == 2
    assert f"from step {step}" in bigfair("train", dataset, *tiny, *STEPS, "--out", stopped).err
    assert_same_run(stopped, unbroken)
    assert not (stopped / "states").exists()


def test_two_jobs_cannot_write_one_run(terminated):
    assert "another job is writing" in terminated[2]


@pytest.mark.parametrize(
    "file", ["weights.safetensors", slow("exp_avg_sq.safetensors"), slow("state.json")]
)
def test_a_damaged_state_falls_back_to_the_one_before(stopped, unbroken, dataset, tiny, file):
    damaged = stopped / "states" / f"step-{logged_steps(stopped)}" / file
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"\1\2\3\4")
    told = bigfair("train", dataset, *tiny, *STEPS, "--out", stopped).err
    assert "damaged. Falling back to the state before" in told
    assert "from step 0" not in told
    assert_same_run(stopped, unbroken)


@pytest.mark.slow
def test_a_disk_that_takes_no_more_leaves_the_last_state(stopped, unbroken, dataset, tiny):
    command, step = ["train", dataset, *tiny, *STEPS, "--out", stopped], logged_steps(stopped)
    job = start("bigfair", *command)
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (60_000, 60_000))
    told = finish(job, status=1).err
    assert f"A resume would fall back to step {step}" in told
    assert "Traceback" not in told
    assert f"from step {step}" in bigfair(*command).err
    assert_same_run(stopped, unbroken)


def test_a_resume_keeps_to_its_version_of_the_dataset(stopped, unbroken, dataset, tiny, tmp_path):
    newer = Dataset.open(shutil.copytree(dataset, tmp_path / "dataset"))
    changes = {"version": 2, "parts": newer.manifest.parts[2:]}
    newer.manifest.model_copy(update=changes).write(newer.location / "manifest.json")
    told = bigfair("train", tmp_path / "dataset", *tiny, *STEPS, "--out", stopped).err
    assert "Keeping to version 1" in told
    assert_same_run(stopped, unbroken)


def test_a_warm_start_begins_at_the_selected_checkpoint(unbroken, dataset, tmp_path):
    flags = ["--init-from", unbroken, "--lr", 1e-30, "--max-steps", 1]
    bigfair("train", dataset, "--out", tmp_path / "warm", *flags)
    source, warm = Run.open(unbroken), Run.open(tmp_path / "warm")
    expected = load_file(source.weights(default_step(source)).path)
    torch.testing.assert_close(load_file(warm.weights(1).path), expected, rtol=0, atol=1e-20)
    other = ["--out", tmp_path / "other", "--trainable-layers", 1]
    assert "has trainable_layers None" in refused("train", dataset, *flags, *other)


def doing(run):
    """What a job is in the middle of, as far as its files tell."""
    states = list(run.glob("states/*"))
    if not all((state / "state.json").exists() for state in states):
        return "saving"
    if len(list(run.glob("scores/*"))) > len(list(run.glob("checkpoints/*.safetensors"))):
        return "validating"
    return "stepping"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kills", "settings"),
    [
        (2, {"trainable_layers": 1, "warmup": 0.2, "weight_decay": 0.1}),
        (6, {"compile": True, "precision": "fp16", "zero_stage": 2}),
        (20, {}),
        (20, {"trainable_layers": 1, "cache_gb": 5e-4}),
        (20, {"precision": "fp16", "zero_stage": 2}),
        (3, {"precision": "fp16", "zero_stage": 0}),
        (3, {"precision": "bf16", "zero_stage": 3}),
    ],
)
def test_kills_at_any_moment_change_no_bit(dataset, tiny_with, tmp_path, kills, settings):
    flags = tiny_with(max_steps=15 * kills, eval_every=7, save_minutes=0.002, **settings)

    def job_for(run):
        return forked("train", dataset, *flags, "--out", run)

    chance, run, interrupted = random.Random(0), tmp_path / "run", Counter()
    for kill in range(kills):
        job, step = job_for(run), logged_steps(run) + chance.randint(1, 5)
        wait_for(lambda step=step: logged_steps(run) >= step)
        if moment := (None, "saving", "validating")[kill % 3]:
            wait_for(lambda moment=moment: doing(run) == moment)
        time.sleep(chance.uniform(0, 0.001 if moment else 0.05))
        job.kill()
        job.join()
        assert job.exitcode == -9
        interrupted[doing(run)] += 1
    for folder in (run, tmp_path / "unbroken"):
        (job := job_for(folder)).join()
        assert job.exitcode == 0
    print(interrupted)
    assert kills < 20 or len(interrupted) == 3
    assert_same_run(run, tmp_path / "unbroken")

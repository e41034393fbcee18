"""Several real processes against one."""

import os
import re
import shutil
import signal
import time

import numpy as np
import psutil
import pytest
from transformers import BertConfig, BertModel

from bigfair.store import Dataset
from bigfair.store.run import Run
from grids import slow
from support import (
    assert_same_run,
    bigfair,
    finish,
    free_port,
    logged_steps,
    on_ranks,
    real_data,
    start,
    start_nodes,
    torchrun,
    wait_for,
)

# Adam hides a wrong gradient scale, and so does clipping.
SGD = {"optimizer": "sgd", "lr": 0.1, "clip_norm": 0.0}
CLIPPED_SGD = {"optimizer": "sgd", "lr": 1.0, "clip_norm": 0.05}
ADAM = {"lr": 1e-4, "average_weights": True}
RECOMPUTED = SGD | {"micro_batch_tokens": 256, "activation_gb": 0.0}
FROZEN = SGD | {"trainable_layers": 1}
ONE_SAMPLE = SGD | {"batch_size": 1}
DECAYED = RECOMPUTED | {"weight_decay": 0.5, "warmup": 0.4, "projection_size": 8}
DECAYED |= {"average_weights": True}
POPULAR = SGD | {"popularity": True, "cosine_scale": 6.0, "average_weights": True}

EACH_STAGE = [(0, SGD), (1, ADAM), (2, DECAYED), (3, POPULAR)]
MIXED = [(0, SGD), (1, ADAM), (2, RECOMPUTED), (2, CLIPPED_SGD), (3, FROZEN), (3, ONE_SAMPLE)]
MIXED += [(1, DECAYED), (3, DECAYED | POPULAR), (2, POPULAR)]
FULL = [
    (stage, settings)
    for stage in range(4)
    for settings in (SGD, CLIPPED_SGD, ADAM, RECOMPUTED, FROZEN, ONE_SAMPLE, DECAYED, POPULAR)
]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [slow(3, MIXED), *(slow(ranks, FULL) for ranks in (1, 2, 3)), (2, EACH_STAGE)],
)
def test_any_ranks_and_zero_stage_train_as_one_process(dataset, tiny_with, tmp_path, ranks, cases):
    commands = []
    for number, (stage, settings) in enumerate(cases):
        train = ["train", dataset, *tiny_with(dropout=0.0, max_steps=6, **settings)]
        bigfair(*train, "--out", tmp_path / f"one-{number}")
        commands.append([*train, "--out", tmp_path / f"many-{number}", "--zero-stage", stage])
    # An epoch whose last batch is a single sample.
    samples = Dataset.open(dataset).samples().count_rows()
    train = ["train", dataset, *tiny_with(dropout=0.0, epochs=1, batch_size=samples - 1, **SGD)]
    bigfair(*train, "--out", tmp_path / "one-last")
    bigfair("score", tmp_path / "one-last")
    commands += [[*train, "--out", tmp_path / "many-last"], ["score", tmp_path / "many-last"]]
    on_ranks(ranks, tmp_path, commands)

    for name in (*range(len(cases)), "last"):
        assert_same_run(tmp_path / f"many-{name}", tmp_path / f"one-{name}", tolerance=5e-5)
    test = Dataset.open(dataset).identity("test")
    many, one = (
        Run.open(tmp_path / name).scores(test, 2).read().sort_by("source_row")
        for name in ("many-last", "one-last")
    )
    assert many.drop_columns("scores") == one.drop_columns("scores")
    np.testing.assert_allclose(
        *(table["scores"].combine_chunks().flatten() for table in (many, one)), atol=1e-4
    )


@pytest.mark.slow
def test_zero_3_equals_one_process_with_layers_wide_enough_for_onednn(
    dataset, backbone, tiny_with, tmp_path
):
    wide = shutil.copytree(backbone, tmp_path / "wide")
    BertModel(BertConfig.from_pretrained(backbone, hidden_size=256)).save_pretrained(wide)
    train = ["train", dataset, *tiny_with(dropout=0.0, max_steps=2, **SGD), "--backbone", wide]
    bigfair(*train, "--out", tmp_path / "one")
    on_ranks(2, tmp_path, [[*train, "--out", tmp_path / "two", "--zero-stage", 3]])
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=5e-5)


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_which_resumes_on_fewer_ranks(dataset, tiny_with, tmp_path):
    settings = tiny_with(dropout=0.0, epochs=2, batch_size=64, eval_every=10, **ADAM)
    train, run = ["train", dataset, *settings], tmp_path / "run"
    first, second = start_nodes(tmp_path, 1, *train, "--out", run)
    wait_for(lambda: logged_steps(run) > 12)
    below = psutil.Process(second.pid).children(recursive=True)
    rank = next(each for each in below if "--local_rank=0" in each.cmdline())
    os.kill(rank.pid, signal.SIGKILL)
    killed = time.monotonic()
    survivor = finish(first, status=1, timeout=60)
    assert finish(second, status=None, timeout=60).status != 0
    assert time.monotonic() - killed < 60
    assert "another rank has died" in survivor.err
    assert "Traceback" not in survivor.err

    assert "Resuming" in bigfair(*train, "--out", run).err
    bigfair(*train, "--out", tmp_path / "unbroken")
    # A sample that was lost or repeated would shift every later batch, and so its loss.
    assert_same_run(run, tmp_path / "unbroken", tolerance=1e-3)


@pytest.mark.slow
def test_a_state_moves_between_any_stages_and_numbers_of_ranks(dataset, tiny_with, tmp_path):
    flags = tiny_with(dropout=0.0, max_steps=100, eval_every=50, popularity=True, **ADAM)
    train = ["train", dataset, *flags]
    run = tmp_path / "run"
    for ranks, stage in ((2, 3), (3, 2), (1, 0), (3, 3), (2, 1)):
        before = logged_steps(run)
        command = ["--module", "bigfair.cli", *train, "--out", run, "--zero-stage", stage]
        job = start(*torchrun(ranks, tmp_path), *command)
        wait_for(lambda before=before: logged_steps(run) > before + 4)
        job.terminate()
        assert "is saved" in finish(job, status=None).err
    bigfair(*train, "--out", run)
    bigfair(*train, "--out", tmp_path / "unbroken")
    assert_same_run(run, tmp_path / "unbroken", tolerance=1e-3)


@pytest.mark.slow
def test_two_nodes_train_the_real_sample_as_one_process_does(tmp_path):
    sample, dataset = real_data("mind-sample"), tmp_path / "dataset"
    bigfair("etl", "mind", "--train", sample / "train", "--test", sample / "dev", "--out", dataset)
    train = ["train", dataset, "--preset", "laptop"]
    for node in start_nodes(tmp_path, 1, *train, "--out", tmp_path / "two"):
        finish(node)
    bigfair(*train, "--out", tmp_path / "one")
    results = bigfair("evaluate", tmp_path / "one", tmp_path / "two", "--json").json()
    print(results["comparisons"])
    assert abs(results["comparisons"][0]["overall"]["difference"]) < 0.005


THREADS_AT_EXIT = """
import atexit, os, pathlib
from bigfair.train.distributed.ranks import join_ranks
names = lambda: [file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")]
count = lambda: os.write(1, f"{rank} has {sum('gloo' in n for n in names())} threads\\n".encode())
second = os.fork()  # so that torch is imported once
rank = os.environ["RANK"] = "0" if second else "1"
if second:
    atexit.register(lambda: print("1 ended with", os.waitpid(second, 0)[1]))
atexit.register(count)
ranks = join_ranks(1)
ranks.gather(0)
count()
"""


def test_no_thread_of_the_last_message_lives_to_abort_the_exit():
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    told = finish(start("python", "-c", THREADS_AT_EXIT, **meeting)).out
    assert "1 ended with 0\n" in told
    for rank in "01":
        working, at_exit = re.findall(rf"{rank} has (\d+) threads", told)
        assert working != at_exit == "0"

"""The recipes in deploy/, and what a job's log says when a rank cannot work."""

import json
import os
import re
import shutil
import signal
import sys

import pytest

from support import (
    ROOT,
    assert_same_run,
    bigfair,
    finish,
    free_port,
    logged_steps,
    on_ranks,
    start,
    wait_for,
)


def rank_of_two(rank, port, *command, **environment):
    place = {"WORLD_SIZE": "2", "RANK": str(rank), "LOCAL_RANK": str(rank)}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return start("bigfair", *command, **place, **environment)


def program(folder, name, text):
    (folder / name).write_text(f"#!/bin/bash\n{text}\n")
    (folder / name).chmod(0o755)
    return folder / name


def test_v100_keeps_to_the_visible_gpus(tmp_path):
    program(tmp_path, "deepspeed", 'echo "[$CUDA_VISIBLE_DEVICES]" "$@"')

    def launched(visible, status=0):
        settings = {"CUDA_VISIBLE_DEVICES": visible, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return finish(start(ROOT / "deploy/v100.sh", 4, "data", "run", **settings), status)

    assert launched("").out.startswith("[] --num_gpus 4 --module")
    assert launched("3,4,5,6,7").out.startswith("[3,4,5,6] --module")
    assert "names 2 GPUs" in launched("4,5", status=2).err


@pytest.mark.slow
def test_variables_and_odd_arguments_reach_every_node(dataset, tiny, tmp_path):
    """In place of SSH stands what matters of it: a shell that inherits nothing."""
    ssh = program(tmp_path, "ssh", 'cd /; exec setsid --wait env -i PATH=/usr/bin:/bin "${@:2}"')
    (tmp_path / "hostfile").write_text("# two nodes\n127.0.0.1 slots=1\nlocalhost slots=1\n")
    (plugin := tmp_path / "spy.py").write_text(
        "import json, os\n"
        f"json.dump(dict(os.environ), open({str(tmp_path)!r} + '/rank' + os.environ['RANK'], 'w'))"
    )
    train, out = (
        ["train", dataset, *tiny, "--max-steps", 2, "--dropout", 0],
        tmp_path / "a?b=1&c $d",
    )
    secrets = {"AWS_SECRET_ACCESS_KEY": "s3 cret'&", "OWN": "1"}
    settings = {"SSH": str(ssh), "MASTER_PORT": str(free_port()), "FORWARD": "OWN", **secrets}
    nodes = [ROOT / "deploy/nodes.sh", tmp_path / "hostfile"]
    told = finish(start(*nodes, *train, "--plugin", plugin, "--out", out, **settings))
    assert "cret" not in told.out + told.err
    for rank in (0, 1):
        assert secrets.items() <= json.loads((tmp_path / f"rank{rank}").read_text()).items()
    bigfair(*train, "--out", tmp_path / "alone")
    assert_same_run(out, tmp_path / "alone", tolerance=1e-3)
    finish(start(*nodes, "stats", "nowhere", **settings), status=2)


@pytest.mark.slow
def test_an_aborted_ranks_last_words_reach_the_jobs_log(dataset, tiny, tmp_path):
    train, port = ["train", dataset, *tiny, "--epochs", 99, "--out", tmp_path / "run"], free_port()
    first, second = (rank_of_two(rank, port, *train, PYTHONFAULTHANDLER="1") for rank in (0, 1))
    wait_for(lambda: logged_steps(tmp_path / "run") > 2)
    second.send_signal(signal.SIGABRT)
    assert "another rank has died" in finish(first, status=1).err
    told = finish(second, status=-signal.SIGABRT).err
    assert "rank 1 on" in told and "cli.py" in told.partition("ends:")[2]


@pytest.mark.slow
def test_one_timeout_covers_the_groups_that_deepspeed_makes():
    code = (
        "from bigfair.train.distributed.ranks import *; join_ranks(2); group = dist.new_group();"
        "print(group._get_backend(torch.device('cpu')).options._timeout)"
    )
    assert finish(start(sys.executable, "-c", code)).out.strip() == "0:02:00"


SLOW_TO_START = """
import time
from bigfair.train import job

start_run = job.start_run
job.start_run = lambda *arguments: time.sleep(25) or start_run(*arguments)
"""


@pytest.mark.slow
def test_the_other_ranks_outwait_a_first_that_takes_long_to_start(dataset, tiny_with, tmp_path):
    """As when it grows a ranker's trees."""
    (plugin := tmp_path / "slow.py").write_text(SLOW_TO_START)
    flags = [*tiny_with(timeout_minutes=0.25, max_steps=1), "--plugin", plugin]
    told = on_ranks(2, tmp_path, [["train", dataset, *flags, "--out", tmp_path / "run"]])
    assert "finished at step 1" in told.out


@pytest.mark.slow
def test_a_process_leaves_its_groups_before_it_ends():
    code = (
        "from bigfair.train.distributed.ranks import *;"
        "atexit.register(lambda: print(dist.is_initialized())); join_ranks(2)"
    )
    assert finish(start(sys.executable, "-c", code)).out.strip() == "False"


SLOW_AT_FIRST = """
import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook

if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
    register_optimizer_step_post_hook(lambda *_: time.sleep(1))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() or not shutil.which("slurmctld"), reason="needs Slurm, and root")
def test_a_slurm_job_at_its_time_limit_requeues_and_ends_as_if_unbroken(dataset, tiny, tmp_path):
    (plugin := tmp_path / "slow_at_first.py").write_text(SLOW_AT_FIRST)
    flags = [*tiny, "--plugin", plugin, "--max-steps", 130, "--epochs", 99, "--batch-size", 8]
    slurm = ["unshare", "--net", "--uts", ROOT / "tests/tools/one_node_slurm.sh", tmp_path]
    size = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gres=none"]
    job = [
        "--time=3",
        "--signal=B:USR1@90",
        ROOT / "deploy/train.sbatch",
        dataset,
        tmp_path / "run",
    ]
    ending = finish(start(*slurm, *size, *job, *flags)).out
    told = (tmp_path / "job.log").read_text()
    assert "JobState=COMPLETED" in ending and "Restarts=1" in ending, ending + told
    assert 0 < int(re.search(r"Resuming .*step (\d+)", told)[1]) < 130
    on_ranks(2, tmp_path, [["train", dataset, *flags, "--out", tmp_path / "unbroken"]])
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_rank_that_is_alone_keeps_to_loopback_unless_told_otherwise(monkeypatch):
    from bigfair.train.distributed.ranks import LOOPBACK, keep_to_loopback

    monkeypatch.setattr(os, "environ", variables := {"GLOO_SOCKET_IFNAME": "ib0"})
    keep_to_loopback()
    assert variables == {"GLOO_SOCKET_IFNAME": "ib0", "NCCL_SOCKET_IFNAME": LOOPBACK}


def test_a_wrong_interface_is_named(monkeypatch):
    from bigfair.core.errors import InputError
    from bigfair.train.distributed.ranks import LOOPBACK, refuse_unknown_interfaces

    for sound in ("l", f"={LOOPBACK}", "^docker", "ib9,l"):
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", sound)
        refuse_unknown_interfaces()
    for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "eth99")
        with pytest.raises(InputError, match=f"{variable} is eth99, but .* has no such network"):
            refuse_unknown_interfaces()

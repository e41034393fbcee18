"""The recipes in deploy/, and what a job's log says when a rank cannot work."""

import json
import os
import signal
import sys

import pytest

from support import ROOT, assert_same_run, bigfair, finish, free_port, logged_steps, start, wait_for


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


def test_a_wrong_interface_is_named(monkeypatch):
    from bigfair.core.errors import InputError
    from bigfair.train.distributed.network import LOOPBACK, refuse_unknown_interfaces

    for sound in ("l", f"={LOOPBACK}", "^docker", "ib9,l"):
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", sound)
        refuse_unknown_interfaces()
    for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "eth99")
        with pytest.raises(InputError, match=f"{variable} is eth99, but .* has no such network"):
            refuse_unknown_interfaces()

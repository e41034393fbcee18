"""No child process, and none below it, outlives its parent's need for it."""

import signal
import sys

import psutil
import pytest

from bigfair.core.process import Child, run_child
from support import finish, start, wait_for


def launcher(pid_file, trap=""):
    """As DeepSpeed's does, it passes no signal on to its rank."""
    script = f"{trap}sleep 300 & echo $! >{pid_file}.new; mv {pid_file}.new {pid_file}; wait"
    return ["sh", "-c", script]


def rank_in(pid_file):
    wait_for(pid_file.exists)
    return psutil.Process(int(pid_file.read_text()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_its_status_and_both_of_its_streams_come_back(tmp_path):
    with (tmp_path / "log").open("wb") as log:
        assert run_child(["sh", "-c", "echo out; echo err >&2; exit 3"], "step", log) == 3
    assert (tmp_path / "log").read_text() == "out\nerr\n"


def test_a_family_that_ignores_sigterm_is_killed_after_its_time(tmp_path):
    child = Child(launcher(tmp_path / "pid", "trap '' TERM; "), seconds_to_stop=0)
    rank = rank_in(tmp_path / "pid")
    assert child.stop() == -signal.SIGKILL
    wait_for(lambda: has_ended(rank))


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 1), (signal.SIGKILL, -9)])
def test_a_family_ends_with_the_parent(tmp_path, ending, status):
    code = "import sys; from bigfair.core.process import *; run_child(sys.argv[1:], 'step')"
    parent = start(sys.executable, "-c", code, *launcher(tmp_path / "pid"))
    rank = rank_in(tmp_path / "pid")
    wait_for(lambda: len(psutil.Process(parent.pid).children()) == 2)  # with the guard
    parent.send_signal(ending)
    told = finish(parent, status=status).err
    assert ("stopped by a signal during `step`" in told) == (ending == signal.SIGTERM)
    wait_for(lambda: has_ended(rank))

import os
import sys

import psutil
import pytest

from bigfair.core.process import usable_cpus, usable_memory
from support import ROOT, finish, start

VERSION_1 = "2:cpuset:/\n1:cpu,cpuacct:/docker/abc\n0::/\n"
PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/job\n", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "300000\n"} | PERIOD, 3),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "-1\n"} | PERIOD, 64),
        ("0::/\n", {}, 64),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == expected


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/pod/job\n", "pod/memory.max"), ("3:memory:/job\n", "memory/job/memory.limit_in_bytes")],
)
def test_a_containers_memory_limit_counts(tmp_path, groups, file):
    assert usable_memory(tmp_path) == psutil.virtual_memory().total
    for name, text in {f"sys/fs/cgroup/{file}": "1000000\n", "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == 1_000_000


@pytest.mark.skipif(sys.platform != "linux", reason="it asks GNU's OpenMP")
def test_a_commands_openmp_spins_only_briefly(tmp_path):
    dataset = ROOT / "tests/stored/1/dataset"
    command = ["bigfair", "train", dataset, "--out", tmp_path, "--model", "unknown"]
    told = finish(start(*command, OMP_DISPLAY_ENV="verbose"), status=2).err
    assert "GOMP_SPINCOUNT = '10000'" in told

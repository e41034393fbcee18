"""`doctor` on a sound machine, and with planted faults."""

import json
import os
import shutil

import pytest

from support import finish, free_port, start, torchrun

pytestmark = pytest.mark.slow  # Its time limit would fail on a machine that other tests keep busy.


def findings_of(*flags, status, **environment):
    told = finish(start("bigfair", "doctor", "--json", *flags, **environment), status).out
    return [
        (each["check"], each["passed"], each["message"]) for each in json.loads(told)["findings"]
    ]


def failures_of(*flags, **environment):
    findings = findings_of(*flags, status=2, **environment)
    return {check: message for check, passed, message in findings if not passed}


def test_a_sound_machine_passes_and_nothing_is_left_behind(backbone, tmp_path):
    findings = findings_of("--backbone", backbone, "--storage", tmp_path / "new/run", status=0)
    assert [check for check, _, _ in findings] == ["Java", "Spark", "torch", "backbone", "storage"]
    assert not os.listdir(tmp_path)


def test_an_old_java_damaged_weights_and_a_bad_path_are_named(backbone, tmp_path):
    (java := tmp_path / "bin/java").parent.mkdir()
    java.write_text("#!/bin/sh\necho 'openjdk version \"1.7.0_80\"' >&2; exit 1\n")
    java.chmod(0o755)
    weights = shutil.copytree(backbone, tmp_path / "bert") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    flags = ["--backbone", weights.parent, "--storage", java / "runs"]
    failures = failures_of(*flags, JAVA_HOME=str(tmp_path))
    assert "is Java 7" in failures["Java"] and "JAVA_HOME" in failures["Java"]
    assert "Spark did not start" in failures["Spark"]
    assert "model.safetensors is cut short" in failures["backbone"]
    assert "cannot write" in failures["storage"]
    assert "torch" not in failures


def test_no_java_a_broken_torch_an_absent_model_and_a_short_uri_are_named(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise OSError('libcudart.so.12: cannot open')")
    flags = ["--backbone", "./nowhere", "--storage", "hdfs:/runs"]
    failures = failures_of(*flags, JAVA_HOME="/nowhere", PYTHONPATH=str(tmp_path))
    assert "apt install" in failures["Java"]
    assert "libcudart" in failures["torch"] and "constraints.txt" in failures["torch"]
    assert "no such folder" in failures["backbone"]
    assert "hdfs://NAMENODE" in failures["storage"]


def test_under_a_launcher_the_ranks_exchange_a_tensor(backbone, tmp_path):
    doctor = ["--module", "bigfair.cli", "doctor", "--backbone", backbone, "--storage", tmp_path]
    assert "2 ranks on 1 node(s)" in finish(start(*torchrun(2, tmp_path), *doctor)).out


def test_a_wrong_interface_and_a_missing_rank_are_named(backbone):
    launched = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    launched["MASTER_PORT"] = str(free_port())
    wrong = failures_of("--backbone", backbone, **launched, GLOO_SOCKET_IFNAME="eth99")
    assert "GLOO_SOCKET_IFNAME is eth99" in wrong["ranks"]
    assert "MASTER_ADDR" in failures_of("--backbone", backbone, **launched)["ranks"]

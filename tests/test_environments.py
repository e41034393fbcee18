"""The small environments of docs/guides/install.md, each installed anew."""

import shutil
import sys

import pytest

from live_service import Service
from support import ROOT, finish, scores_table, start

pytestmark = pytest.mark.slow


def environment(folder, name):
    finish(start(sys.executable, "-m", "venv", folder / name))
    source = shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "demo"))
    pip = [folder / name / "bin/pip", "install", "--quiet"]
    finish(
        start(*pip, "-c", ROOT / "constraints.txt", "-r", ROOT / f"deploy/requirements-{name}.txt")
    )
    finish(start(*pip, "--no-deps", source))

    def run(*arguments, status=0):
        alone = {"PYTHONPATH": "", "PYSPARK_PYTHON": str(folder / name / "bin/python")}
        no_java = {"JAVA_HOME": "/nowhere"} if name == "audit" else {}
        return finish(start(folder / name / "bin/bigfair", *arguments, **alone, **no_java), status)

    return run


def test_an_audit_needs_neither_spark_nor_java(tmp_path):
    run = environment(tmp_path, "audit")
    scores_table(users=200).to_csv(tmp_path / "scores.csv")
    run("audit", "--scores", tmp_path / "scores.csv", "--out", tmp_path / "report")
    assert "No decision" in (tmp_path / "report/report.html").read_text()
    etl = ["etl", "mind", "--train", tmp_path, "--test", tmp_path, "--out", tmp_path / "dataset"]
    assert "is not installed here" in run(*etl, status=2).err


def test_the_spark_side_needs_no_torch(tmp_path, logs, backbone, runs):
    run = environment(tmp_path, "spark")
    splits = ["--train", logs / "train", "--test", logs / "dev", "--tokenizer", backbone]
    run("etl", "mind", *splits, "--out", tmp_path / "dataset")
    assert run("evaluate", *runs, "--dataset", tmp_path / "dataset", "--json").json()["comparisons"]
    assert "run: bigfair score" in run("evaluate", runs[0], "--split", "train", status=2).err


def test_serving_needs_no_spark_deepspeed_or_transformers(tmp_path, runs):
    run = environment(tmp_path, "serve")
    run("export", runs[0], "--out", tmp_path / "model")
    assert len(run("recommend", tmp_path / "model", "--json").json()["recommendations"]) == 10
    run("promote", tmp_path / "model", "--to", tmp_path / "production")
    with Service(tmp_path / "production", python=tmp_path / "serve/bin/python") as service:
        assert service.ready().call("POST", "/recommend", {"history": []})["recommendations"]

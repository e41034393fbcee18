"""A standalone master with two workers, and a Connect server, on loopback and against local mode."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pyspark
import pytest

from bigfair.store import Dataset
from support import BIN, ROOT, bigfair, contents_of, finish, free_port, start, wait_for

pytestmark = pytest.mark.slow

SPARK_HOME = Path(pyspark.__file__).parent
LOOPBACK = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_HOME": str(SPARK_HOME)}


def stop(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def cluster(tmp_path):
    """The master's URL, and the workers."""

    def daemon(name, *arguments):
        command = [SPARK_HOME / "bin/spark-class", f"org.apache.spark.deploy.{name}", *arguments]
        command += ["--host", "127.0.0.1", "--webui-port", free_port()]
        options = {"SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
        process = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | LOOPBACK | options,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        cleanup.callback(stop, process)
        return process

    with contextlib.ExitStack() as cleanup:
        url = f"spark://127.0.0.1:{(port := free_port())}"
        daemon("master.Master", "--port", port)
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        yield url, [daemon("worker.Worker", url, "-c", 1, "-d", tmp_path / f"w{n}") for n in (1, 2)]


@pytest.fixture
def connect():
    pytest.importorskip("grpc_status", reason='it needs pip install "pyspark[connect]"')
    settings = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": (port := free_port()),
        "spark.sql.shuffle.partitions": 3,
        "spark.ui.enabled": "false",
    }
    program = ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    flags = [f"--conf={name}={value}" for name, value in settings.items()]
    server = start("spark-submit", *flags, *program, **LOOPBACK, PYSPARK_PYTHON=sys.executable)
    try:
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        yield f"sc://127.0.0.1:{port}"
    finally:
        stop(server)


@pytest.fixture(scope="module")
def events(tmp_path_factory, backbone):
    logs = tmp_path_factory.mktemp("events")
    bigfair("simulate", "--out", logs, "--users", 2000, "--format", "events")
    tables = ["--events", logs / "events", "--news", logs / "news.parquet"]
    return [
        "etl",
        "events",
        *tables,
        "--since",
        "2019-11-09",
        "--test-days",
        1,
        "--tokenizer",
        backbone,
    ]


def files_of(dataset):
    """They are named after their content, so this stands for every byte of them."""
    return Dataset.open(dataset).manifest.model_copy(update={"ingestion": None})


def submit(url, *arguments):
    settings = ["--conf", "spark.sql.shuffle.partitions=3", "--conf", "spark.ui.enabled=false"]
    command = ["spark-submit", "--master", url, *settings, ROOT / "cli.py", *arguments]
    return start(
        *command, **LOOPBACK, PYSPARK_PYTHON=shutil.which("python", path=BIN), TZ="Asia/Tokyo"
    )


def test_a_cluster_that_loses_a_worker_gives_what_local_mode_gives(cluster, events, runs, tmp_path):
    url, workers = cluster
    measured = finish(submit(url, "evaluate", *runs, "--json")).json()
    assert measured == bigfair("evaluate", *runs, "--json").json()

    job = submit(url, *events, "--out", tmp_path / "cluster")
    wait_for(lambda: (tmp_path / "cluster/ingestion/histories").exists())
    assert all(any((tmp_path / name).iterdir()) for name in ("w1", "w2"))
    stop(workers[0])
    finish(job)
    bigfair(*events, "--out", tmp_path / "local")
    assert files_of(tmp_path / "cluster") == files_of(tmp_path / "local")


def test_connect_gives_what_local_mode_gives_and_needs_no_java(connect, events, runs, tmp_path):
    def through_connect(*arguments):
        return finish(start("bigfair", *arguments, "--master", connect, JAVA_HOME="/nowhere"))

    evaluate = ["evaluate", *runs, "--json"]
    assert through_connect(*evaluate).json() == bigfair(*evaluate).json()
    through_connect(*events, "--out", tmp_path / "connect")
    bigfair(*events, "--out", tmp_path / "local")
    assert files_of(tmp_path / "connect") == files_of(tmp_path / "local")


def test_a_killed_driver_leaves_the_previous_dataset_whole(cluster, events, tmp_path):
    out = tmp_path / "dataset"
    bigfair(*events, "--out", out, "--until", "2019-11-13")
    before = contents_of(Dataset.open(out))
    for folder in ("ingestion/histories", "impressions", "popularity"):
        written = {file: file.stat().st_mtime_ns for file in (out / folder).rglob("*")}
        job = submit(cluster[0], *events, "--out", out)
        wait_for(
            lambda folder=folder, written=written: (
                set((out / folder).rglob("*")) != set(written)
                or any(file.stat().st_mtime_ns != time for file, time in written.items())
            )
        )
        stop(job)
        assert contents_of(Dataset.open(out)) == before
    finish(submit(cluster[0], *events, "--out", out))
    bigfair(*events, "--out", tmp_path / "unbroken")
    bigfair("etl", "prune", out, "--keep", 1)
    assert contents_of(Dataset.open(out)) == contents_of(Dataset.open(tmp_path / "unbroken"))

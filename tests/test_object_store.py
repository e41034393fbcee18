"""Every stage against a real S3-compatible server."""

import json
import os
import shutil
import signal
import socket
import subprocess

import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from bigfair.store.location import Location
from live_service import Service, eventually
from support import ROOT, assert_same_run, bigfair, finish, free_port, start, wait_for

pytestmark = pytest.mark.slow

KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret"}


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: `weed` is not on the PATH")
    folder, port = tmp_path_factory.mktemp("seaweed"), free_port()
    keys = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = ["weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-s3"]
    command += [f"-s3.config={folder}/s3.json", "-master.volumeSizeLimitMB=64", "-volume.max=30"]
    command.append("-master.telemetry=false")
    for service in ("master", "volume", "filer", "s3"):
        command.append(f"-{service}.port={port if service == 's3' else free_port()}")
        command.append(f"-{service}.port.grpc={free_port()}")
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        address = {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http"}
        client = fs.S3FileSystem(
            access_key=keys["accessKey"],
            secret_key=keys["secretKey"],
            allow_bucket_creation=True,
            **address,
        )
        client.create_dir("news")
        yield "&".join(f"{key}={value}" for key, value in address.items()) + "&region=us-east-1"
    finally:
        server.kill()
        server.wait()


def test_the_pipeline_runs_and_resumes_on_s3(
    endpoint, logs, dataset, backbone, tiny, tmp_path, monkeypatch
):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    remote, run = (f"s3://news/{name}?{endpoint}" for name in ("dataset", "run"))
    splits = ["--train", logs / "train", "--test", logs / "dev", "--tokenizer", backbone]
    finish(start("bigfair", "etl", "mind", *splits, "--out", remote))

    flags = [*tiny, "--max-steps", 60, "--eval-every", 10]
    job = start("bigfair", "train", remote, "--out", run, *flags)
    wait_for(lambda: (Location.of(run) / "checkpoints/step-20.safetensors").is_file())
    os.kill(job.pid, signal.SIGKILL)
    finish(job, status=-9)
    assert "Resuming" in bigfair("train", remote, "--out", run, *flags).err
    there = finish(start("bigfair", "evaluate", run, "--json")).json()

    bigfair("train", dataset, "--out", tmp_path / "run", *flags)
    assert there["runs"] == bigfair("evaluate", tmp_path / "run", "--json").json()["runs"]
    (tmp_path / "copy" / "checkpoints").mkdir(parents=True)
    for name in Location.of(run).files():
        if name.startswith(("checkpoints", "metrics")):
            (tmp_path / "copy" / name).write_bytes((Location.of(run) / name).read())
    assert_same_run(tmp_path / "copy", tmp_path / "run")


def test_a_services_log_is_written_to_s3(endpoint, tmp_path, monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    log = Location.of(f"s3://news/log?{endpoint}")
    view = {"news_id": "N1", "time": "2024-03-05T12:00", "clicked": True, "user_id": "U"}
    with Service(ROOT / "tests/stored/3/model", "--state", tmp_path, "--log", log.uri) as service:
        service.ready().call("POST", "/events", {"events": [view]})
        [name] = eventually((log / "events").files)
    assert name.startswith("day=2024-03-05/") and len((log / "news").files()) == 1
    assert pq.read_table((log / "events" / name).open())["user_id"].to_pylist() == ["U"]

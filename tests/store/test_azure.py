"""Publishing on Azurite, Microsoft's emulator, where a file is emptied as its upload begins."""

import base64
import hashlib
import hmac
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from urllib.parse import urlencode

import pytest

from bigfair.core import uris
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.run import Run
from support import ROOT, bigfair, contents_of, finish, free_port, refused, start, wait_for

pytestmark = pytest.mark.slow

ACCOUNT, KEY = "bigfair", b"a key for this test alone"

# As a night does, it writes the files that it keeps once more, adds one, and publishes.
WRITER = """
import sys
from bigfair.store import Dataset, tables
from bigfair.store.dataset import publish
from bigfair.store.run import Run

dataset, run = Dataset.open(sys.argv[1]), Run.open(sys.argv[2])
print("ready", flush=True)
while True:
    root, manifest = dataset.location, dataset.manifest
    tables.write_table(root, "news", dataset.read_news())
    row = {"file": "log", "line": manifest.version, "reason": "", "content": ""}
    added = tables.write_table(root, "rejected", tables.pa.Table.from_pylist([row], tables.REJECTED))
    changes = {"version": manifest.version + 1, "rejected_files": [added]}
    dataset = publish(root, manifest.model_copy(update=changes))
    run.update(notes=[str(dataset.manifest.version)])
"""


def shared_access_signature(year=2099):
    """With one, Arrow looks for no other credentials."""
    fields = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": f"{year}-01-01T00:00:00Z"}
    fields |= {"spr": "https,http", "sv": "2019-12-12"}
    order = ("sp", "ss", "srt", "st", "se", "sip", "spr", "sv")
    text = "".join(f"{each}\n" for each in (ACCOUNT, *(fields.get(name, "") for name in order)))
    signature = base64.b64encode(hmac.digest(KEY, text.encode(), hashlib.sha256)).decode()
    return urlencode(fields | {"sig": signature})


@pytest.fixture(scope="module")
def on_azure(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        pytest.skip("needs Azurite: `azurite-blob` is not on the PATH")
    port = free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
    accounts = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{base64.b64encode(KEY).decode()}"}
    server = subprocess.Popen(command, env=os.environ | accounts, cwd=tmp_path_factory.mktemp("az"))

    def place(name, year=2099):
        query = f"enable_tls=false&{shared_access_signature(year)}"
        return Location.of(f"abfs://{ACCOUNT}@127.0.0.1:{port}/news/{name}?{query}")

    try:
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        place("dataset").filesystem.create_dir("news")
        yield place
    finally:
        server.kill()
        server.wait()


def signed(place):
    return f"{place.uri}&{place.secret}"


def upload(folder, place):
    for path in Location.of(folder).files():
        (place / path).write((folder / path).read_bytes())
    return place


def test_a_reader_sees_a_whole_version_whenever_the_writer_is_killed(on_azure):
    dataset = upload(ROOT / "tests/stored/1/dataset", on_azure("dataset"))
    run = upload(ROOT / "tests/stored/1/runs/nrms", on_azure("run"))
    chance, seen = random.Random(0), [1]

    def read():
        opened = Dataset.open(dataset)
        opened.require_intact()
        assert Run.open(run).steps() == [1]
        seen.append(opened.manifest.version)

    left_empty = 0
    for kill in range(45):
        writer = start(sys.executable, "-c", WRITER, signed(dataset), signed(run))
        wait_for(lambda: os.fstat(writer.outputs[0].fileno()).st_size)  # noqa: B023
        read()
        time.sleep(chance.uniform(0, 0.3))
        # Two kills in three wait for the worst moment.
        if copy := [None, dataset / "manifest.json", run / "run.json"][kill % 3]:
            wait_for(lambda: not copy.size())
        writer.kill()
        finish(writer, status=-9)
        left_empty += not ((dataset / "manifest.json").size() and (run / "run.json").size())
        read()
    print(f"{left_empty} kills left an empty file. {len(seen)} reads saw up to version {seen[-1]}.")
    assert left_empty and seen[-1] > 1


def test_a_night_that_is_killed_as_it_publishes_ends_as_an_unbroken_one(
    on_azure, backbone, tmp_path
):
    logs = ROOT / "tests/cases/float-user-ids"
    etl = ["etl", "events", "--events", logs / "floats", "--news", logs / "news.csv"]
    etl += ["--test-days", 1, "--tokenizer", backbone]
    remote = on_azure("nightly")
    bigfair(*etl, "--out", signed(remote), "--until", "2024-03-04")
    bigfair(*etl, "--out", tmp_path / "unbroken")
    either = [contents_of(Dataset.open(place)) for place in (remote, tmp_path / "unbroken")]
    for moment in (
        lambda: "2024-03-04" in (remote / "impressions").names(),
        lambda: (remote / "versions/2.json").exists(),
    ):
        job = start("bigfair", *etl, "--out", signed(remote))
        wait_for(moment, seconds=600)
        os.killpg(job.pid, signal.SIGKILL)
        finish(job, status=None)
        assert contents_of(Dataset.open(remote)) in either
    bigfair(*etl, "--out", signed(remote))
    assert contents_of(Dataset.open(remote)) == either[1]


def test_no_token_is_stored_or_printed_and_a_new_one_makes_no_file_new(
    on_azure, backbone, tiny, tmp_path, monkeypatch
):
    printed = []

    def command(*words, year=2099):
        """As a process of its own would, it knows only the tokens among its words."""
        words = [signed(on_azure(w[1:], year)) if str(w)[0] == "@" else w for w in words]
        monkeypatch.setattr(uris, "_remembered", {})
        outcome = bigfair(*words)
        printed.append(outcome.out + outcome.err)
        return printed[-1]

    upload(ROOT / "tests/cases/float-user-ids", on_azure("signed/logs"))
    etl = [
        "etl",
        "events",
        "--events",
        "@signed/logs/floats/*.csv",
        "--news",
        "@signed/logs/news.csv",
    ]
    etl += ["--test-days", 1, "--tokenizer", backbone, "--out", "@signed/dataset"]
    assert "new or changed files" in command(*etl)
    assert "new or changed files" not in command(*etl, year=2098)

    # As earlier releases stored it.
    file = on_azure("signed/dataset") / "manifest.json"
    manifest = json.loads(now := file.read())
    sources = manifest["ingestion"]["sources"].items()
    manifest["ingestion"]["sources"] = {f"{name}&{file.secret}": each for name, each in sources}
    file.write(json.dumps(manifest).encode())
    assert "new or changed files" not in command(*etl, year=2097)
    file.write(now)

    train, run = ["train", "@signed/dataset", *tiny, "--max-steps", 2], "@signed/run"
    command(*train, "--out", run)
    for year in (2096, 2095):
        command(*train, "--init-from", run, "--out", tmp_path / "warm", year=year)
    monkeypatch.setattr(uris, "_remembered", {})
    assert "BIGFAIR_SIGNED_URIS" in refused("score", tmp_path / "warm")
    command("score", tmp_path / "warm", "--dataset", "@signed/dataset")
    command("evaluate", run, "--out", "@signed/report", year=2094)
    command("predict", run, "--out", "@signed/scores.parquet")
    command(
        "audit", "@signed/dataset", "@signed/scores.parquet", "--out", tmp_path / "audit", "--json"
    )
    command("export", run, "--out", "@signed/model")
    command(
        "embed", "@signed/model", "--news", "@signed/logs/news.csv", "--out", "@signed/news.parquet"
    )
    command("promote", "@signed/model", "--to", "@signed/production")
    command("recommend", "@signed/production", year=2093)
    command("stats", "@signed/dataset", "--json")

    folders = [on_azure("signed"), Location.of(tmp_path)]
    stored = {name: (folder / name).read() for folder in folders for name in folder.files()}
    assert [name for name, content in stored.items() if b"sig=" in content] == []
    assert [text for text in printed if "sig=" in text] == []

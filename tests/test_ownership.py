"""What a command may replace or delete, and what it does about damage to its own output."""

import os
import shutil
import subprocess
import zipfile

import pandas as pd
import pytest

from bigfair.store import Dataset
from bigfair.store.run import Run, default_step
from support import (
    BIN,
    ROOT,
    bigfair,
    files_below,
    refused,
    scores_table,
    stored_command,
    stored_training,
)

STORED = ROOT / "tests/stored/1"
# Each is a name that some command writes.
STRANGERS = [
    *("manifest.json", "run.json", "model.json", "simulation.json", "metrics.json", "README.md"),
    *("report.html", "history.csv", "popularity.csv", "cold.svg", "table.tex", "tokenizer.json"),
    *("news/mine.parquet", "versions/1.json", "staging/notes.txt", "events/day.parquet"),
    *("train/news.tsv", "cells/notes.txt", "cache/notes.txt", "logs/notes.txt", "mine.partial"),
]


def plant(folder, paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f'{{"mine": "{path}"}}')
    return {path: (folder / path).read_bytes() for path in paths}


def events_command(folder):
    tables = ["--events", folder / "day.csv", "--news", folder / "news.csv", "--test-days", 1]
    (folder / "day.csv").write_text("user_id,news_id,time,clicked\nU0,N1,2024-03-05 12:00,1\n")
    return ["etl", "events", *tables, "--tokenizer", folder / "runs/plm-nr"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return tmp_path / "stored"


def test_no_command_writes_over_strangers_its_input_or_a_link_to_either(stored, logs, backbone):
    plant(stored / "theirs", STRANGERS)
    with zipfile.ZipFile("theirs/prediction.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("prediction.txt", "1 [1,2]\n")
    mine = pd.DataFrame({"news_id": ["N1"], "title": ["Pasta"], "category": "a", "vector": [[1.0]]})
    mine.to_parquet("theirs/vectors.parquet")
    (stored / "tables").mkdir()
    mine.to_parquet("tables/news.parquet")
    scores_table(users=20).to_csv("tables/history.csv")
    shutil.copytree(logs, "mind")
    (stored / "study.toml").write_text('dataset = "dataset"\n[[grid]]\nmodels = ["nrms"]\n')

    run, splits = (
        ["runs/plm-nr", "--dataset", "dataset"],
        ["--train", "mind/train", "--test", "mind/dev"],
    )
    commands = [
        (["simulate", "--users", 10], ["theirs", "dataset"]),
        (["etl", "mind", *splits, "--tokenizer", backbone], ["theirs", "mind/train", "mind"]),
        (["etl", "ebnerd", *splits], ["theirs", "mind/train"]),
        (events_command(stored), ["theirs", "day.csv", "runs/plm-nr", "."]),
        (
            ["train", "dataset", "--init-from", "runs/nrms"],
            ["theirs", "dataset", "runs/nrms", "model"],
        ),
        (["export", *run], ["theirs", "runs/plm-nr", "dataset"]),
        (["study", "study.toml"], ["theirs", "dataset", "study.toml"]),
        (["evaluate", *run], ["theirs"]),
        (["audit", "--scores", "tables/history.csv"], ["theirs", "tables", "tables/history.csv"]),
        (["audit", "dataset", "tables/history.csv"], ["theirs", "tables"]),
        (["predict", *run], ["theirs/prediction.zip", "theirs/vectors.parquet"]),
        (["evaluate", *run, "--baseline", "tables/history.csv"], ["tables"]),
        (
            ["embed", "model", "--news", "tables"],
            ["theirs/vectors.parquet", "tables/news.parquet", "model/news.parquet"],
        ),
    ]
    before, links = files_below(stored), stored.parent / "links"
    links.mkdir()
    for command, targets in commands:
        for target in targets:
            link = links / f"{len(os.listdir(links))}{(stored / target).suffix}"
            link.symlink_to(stored / target)
            for out in (target, link):
                assert "--out" in refused(*command, "--out", out)
                assert files_below(stored) == before
    assert "--out" in bigfair("demo", "--out", "theirs", status=2).err
    assert files_below(stored) == before
    assert all(link.is_symlink() for link in links.iterdir())


def test_another_commands_lock_does_not_make_a_folder_ours(tmp_path):
    (tmp_path / ".bigfair.lock").write_text("local dataset")
    planted = plant(tmp_path, ["train/news.tsv"])
    assert "holds other files" in refused("simulate", "--users", 10, "--out", tmp_path)
    assert planted.items() <= files_below(tmp_path).items()


def test_a_datasets_jobs_leave_what_others_put_into_it(stored):
    dataset = stored / "dataset"
    paths = ["notes.txt", "news/mine.parquet", "versions/old.json", "staging/train/log.csv"]
    planted = plant(dataset, [*paths, "impressions/2024-03-01/copy.parquet", "rejected/a.partial"])
    other = shutil.copytree(STORED / "dataset", stored / "other")
    (dataset / "samples/2020-01-01").symlink_to(next((other / "samples").iterdir()))
    bigfair(*events_command(stored), "--out", dataset)
    assert "Removed 1 versions" in bigfair("etl", "prune", dataset, "--keep", 1).out
    assert planted.items() <= files_below(dataset).items()
    assert files_below(other) == files_below(STORED / "dataset")
    Dataset.open(dataset).require_intact()


def test_a_resume_leaves_what_others_put_into_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(stored := stored_training(tmp_path))
    paths = ["checkpoints/best.safetensors", "scores/notes.txt", "states/step-8/notes.txt"]
    planted = plant(run := stored / "runs/plm-nr", [*paths, "tensorboard/a.png", "big.partial"])
    bigfair(*stored_command("plm-nr", run))
    assert planted.items() <= files_below(run).items()
    assert not list(run.glob("states/*/*.safetensors"))

    (run / "run.json").write_bytes(b"")
    assert Run.open(run).record.status == "finished"
    assert "restored" in bigfair(*stored_command("plm-nr", run)).err
    Run.open(run).weights(default_step(Run.open(run))).write(b"cut")
    assert "damaged" in refused(*stored_command("plm-nr", run))


def test_a_report_replaces_an_earlier_one_and_nothing_else(tmp_path):
    """The earlier one is release 4d18641's, which kept no list of its files."""
    folder = shutil.copytree(ROOT / "tests/stored/1-outputs/report", tmp_path / "report")
    planted = plant(folder, ["notes.csv", "logo.svg"])
    scores_table(users=40).to_csv(tmp_path / "scores.csv")
    audit = ["audit", "--scores", tmp_path / "scores.csv", "--out", folder]
    assert (folder / "comparisons.csv").exists()
    for _ in range(2):
        bigfair(*audit)
    assert not (folder / "comparisons.csv").exists()
    assert planted.items() <= files_below(folder).items()

    (folder / "history.csv").write_text("edited")
    before = files_below(folder)
    assert "history.csv would be replaced" in refused(*audit)
    assert files_below(folder) == before


def test_a_single_file_replaces_an_earlier_one_of_any_release(stored):
    outputs = shutil.copytree(ROOT / "tests/stored/1-outputs", stored / "outputs")
    (stored / "link.zip").symlink_to(outputs / "prediction.zip")
    before = files_below(outputs)
    for _ in range(2):
        bigfair("predict", "runs/nrms", "--dataset", "dataset", "--out", "link.zip")
        bigfair("embed", "model", "--news", "news.csv", "--out", outputs / "vectors.parquet")
    changed = {path for path, content in files_below(outputs).items() if before[path] != content}
    assert changed == {"prediction.zip", "vectors.parquet"}
    assert (stored / "link.zip").is_symlink()


def test_a_reader_that_leaves_early_costs_neither_the_report_nor_the_gate(tmp_path):
    scores_table(users=40).to_csv(tmp_path / "scores.csv")
    command = [BIN / "bigfair", "audit", "--scores", tmp_path / "scores.csv", "--out", tmp_path]
    reading, writing = os.pipe()
    os.close(reading)
    ended = subprocess.run([*command, "--min-cold-auc", "0.99"], stdout=writing, stderr=writing)
    os.close(writing)
    assert ended.returncode == 3
    assert (tmp_path / "report.html").is_file()


@pytest.mark.parametrize(
    "lose", [os.remove, lambda file: os.truncate(file, 0), lambda file: os.truncate(file, 99)]
)
def test_a_lost_manifest_costs_nothing_even_if_the_next_job_fails(stored, lose):
    (stored / "dataset/.bigfair.lock").write_text("local dataset")
    before, manifest = files_below(stored / "dataset"), Dataset.open("dataset").manifest
    lose("dataset/manifest.json")
    assert Dataset.open("dataset").manifest == manifest
    assert "no such file" in refused(
        *events_command(stored), "--events", "typo", "--out", "dataset"
    )
    assert files_below(stored / "dataset") | {"manifest.json": b""} == before | {
        "manifest.json": b""
    }
    assert (stored / "dataset/manifest.json").stat().st_size > 99


def test_a_damaged_dataset_is_named_by_etl_and_export(stored):
    [news] = (stored / "dataset/news").iterdir()
    os.truncate(news, 100)
    export = ["export", "runs/plm-nr", "--dataset", "dataset", "--out", "fresh"]
    prune = ["etl", "prune", "dataset", "--keep", 1]
    for command in (export, prune, [*events_command(stored), "--out", "dataset"]):
        assert f"{news.name} is missing or damaged" in refused(*command)
    assert not (stored / "fresh").exists()


def test_export_and_score_mend_their_output_and_an_edited_card_stays(stored):
    export = ["export", "runs/naml", "--dataset", "dataset", "--out", "fresh"]
    bigfair(*export)
    sound = files_below(stored / "fresh")
    for path in sound.keys() - {"README.md", ".bigfair.lock"}:
        os.truncate(stored / "fresh" / path, len(sound[path]) // 2)
        bigfair(*export)
        assert files_below(stored / "fresh") == sound
    (stored / "fresh/README.md").write_bytes(edited := b"Ours.\n" + sound["README.md"])
    assert "so it stays" in bigfair(*export).err
    assert (stored / "fresh/README.md").read_bytes() == edited

    scores = Run.open("runs/naml").scores(Dataset.open("dataset").identity("test"), 1)
    rows = scores.read().num_rows
    os.truncate((scores.location / scores.files()[0].path).path, 50)
    assert "scored again" in bigfair("score", "runs/naml", "--dataset", "dataset").err
    assert scores.read().num_rows == rows


@pytest.mark.parametrize("out", ["dbfs:/x", "hdfs:/x", "s3:/bucket/x", "dbfs:///x", "caf\udce9"])
def test_a_place_that_cannot_be_opened_does_not_become_a_local_folder(stored, out):
    before = sorted(os.listdir())
    for command in (
        ["simulate", "--users", 10],
        ["export", "runs/nrms", "--dataset", "dataset"],
        ["demo"],
    ):
        refused(*command, "--out", out)
    assert sorted(os.listdir()) == before


def test_a_file_whose_name_is_not_utf8_is_named(tmp_path):
    scores_table(users=20).to_csv(tmp_path / "caf\udce9.csv")
    for table in (tmp_path, tmp_path / "caf\udce9.csv"):
        assert r"caf\udce9.csv: this name is not UTF-8" in refused("audit", "--scores", table)

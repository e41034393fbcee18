"""`forget` on what each format stored. These need neither Spark nor training."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from bigfair import api
from bigfair.core.errors import InputError
from bigfair.etl.stats import dataset_stats
from bigfair.jobs.forget.removal import write_without
from bigfair.signals.reports import stamps_of
from bigfair.store import Dataset, tables
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location
from bigfair.store.manifest import SPLITS
from bigfair.store.ownership import locked
from bigfair.store.run import IdMap, Run
from bigfair.store.service import ServiceLog
from grids import slow
from support import ROOT, bigfair, files_below, impressions_of, refused, wait_for
from traces import files_that_name, forget


def all_impressions(folder):
    dataset = Dataset.open(folder)
    return {id: row for split in SPLITS for id, row in impressions_of(dataset, split).items()}


def rows_beside(folder, owner, names):
    """Each row of the owner's files, joined with its rows in the others."""
    dataset, rows = Dataset.open(folder), []
    for part in dataset.manifest.parts:
        files = [file for name in (owner, *names) if (file := getattr(part, name))]
        for group in range(len(getattr(part, owner).group_sizes()) if getattr(part, owner) else 0):
            read = [tables.read_group(dataset.location, file, group).to_pylist() for file in files]
            rows += zip(*read, strict=True)
    return rows


def everything(folder):
    beside = ["signals", "segments", "pages", "waits"]
    return rows_beside(folder, "impressions", beside) + rows_beside(
        folder, "samples", ["sample_signals"]
    )


def scores_below(folder):
    return {
        index.parent: [
            row
            for file in json.loads(index.read_text())["files"]
            for row in pq.read_table(index.parent / file["path"]).to_pylist()
        ]
        for index in folder.rglob("scores/*/*/scores.json")
    }


def a_tested_reader(stored):
    return Dataset.open(stored / "dataset").impressions("test").to_table()["user_id"][0].as_py()


@pytest.mark.parametrize("stored", [1, 2, 3], indirect=True)
def test_nothing_of_a_reader_is_left_and_all_else_is_as_it_was(stored):
    user = a_tested_reader(stored)
    rows, scores = everything(stored / "dataset"), scores_below(stored)
    before = Dataset.open(stored / "dataset")
    theirs = [row for row in all_impressions(stored / "dataset").values() if row["user_id"] == user]
    assert len(files_that_name(user, stored)) > 5

    told = forget([user, "nobody"], stored).out
    assert f"impressions: {len(theirs)}," in told and "Found 1 of the table's 2 readers." in told
    assert user not in told
    assert files_that_name(user, stored) == []
    assert everything(stored / "dataset") == [row for row in rows if row[0]["user_id"] != user]
    others = {at: [row for row in own if row["user_id"] != user] for at, own in scores.items()}
    assert str(scores_below(stored)) == str(others)  # as text, since some hold NaN

    after = Dataset.open(stored / "dataset")
    after.require_intact()
    for splits in (SPLITS, ["valid"], ["test"]):
        assert after.identity(*splits) == before.identity(*splits)
    was, now = (dataset_stats(each)["all"] for each in (before, after))
    assert now["users"] == was["users"] - 1
    assert now["clicks"] == was["clicks"] - sum(sum(row["labels"]) for row in theirs)

    files = files_below(stored)
    assert "removed" not in forget([user], stored).out
    changed = {path for path, content in files_below(stored).items() if files.get(path) != content}
    assert all(path.startswith("served/state.") for path in changed)  # It erases up to now again.


def test_an_id_that_the_first_release_kept_as_a_float_is_found(tmp_path):
    dataset = shutil.copytree(ROOT / "tests/stored/1-stuck/dataset", tmp_path / "dataset")
    assert files_that_name("7.0", dataset)
    assert "Found 1 of" in forget(["7"], dataset).out
    assert files_that_name("7.0", dataset) == []


def test_totals_stay_and_are_not_due_to_be_counted_again(stored):
    before = Dataset.open(stored / "dataset").manifest.popularity
    forget([a_tested_reader(stored)], stored / "dataset")
    after = Dataset.open(stored / "dataset").manifest
    assert after.popularity.files() == before.files()
    stamps = stamps_of(after.parts, before.delay_seconds)
    assert all(day.stamp == stamps[number] for number, day in after.popularity.days.items())


@pytest.mark.parametrize("places", [["dataset"], slow(["runs"])])
def test_a_run_is_evaluated_without_them_whichever_has_forgotten(stored, places):
    user, run = a_tested_reader(stored), Run.open(stored / "runs/plm-nr")
    scored = run.scores(Dataset.open(stored / "dataset").identity("test"), 1).read().to_pylist()
    aucs = [
        np.mean(np.subtract.outer(scores[labels == 1], scores[labels == 0]) > 0)
        for row in scored
        if row["user_id"] != user
        for scores, labels in [(np.array(row["scores"]), np.array(row["labels"]))]
    ]
    forget([user], *(stored / place for place in places))
    result = api.evaluate(stored / "runs/plm-nr", dataset=stored / "dataset", front_page=True)
    [measured] = result.to_dict()["runs"]
    assert measured["checkpoints"][0]["overall"]["auc"] == pytest.approx(np.mean(aucs), abs=1e-6)
    assert measured["front_page"]["overall"]["clicks"] < 24


@pytest.mark.slow
def test_a_report_loses_their_example_and_keeps_the_others(stored, tmp_path):
    report = tmp_path / "report"
    result = api.evaluate(stored / "runs/plm-nr", dataset=stored / "dataset", out=report).to_dict()
    page, (example, *others) = (report / "report.html").read_text(), result["examples"]
    shown = Dataset.open(stored / "dataset").impressions("test").to_table().to_pylist()
    titles = Dataset.open(stored / "dataset").read_news()["title"].to_pylist()
    [user] = {
        row["user_id"]
        for row in shown
        if row["history_length"] == example["history_length"]
        and [titles[index] for index in row["history"][::-1][:3]] == example["latest_clicks"]
    }
    kept = [each for each in others if each["reader_group"] != example["reader_group"]]
    assert "examples: " in forget([user], report).out
    assert kept and json.loads((report / "metrics.json").read_text()) == result | {"examples": kept}
    assert (report / "report.html").read_text().count(" reader: ") == len(kept)

    # An earlier release kept no list of its files, and did not note whose an example might be.
    shutil.rmtree(report / ".bigfair-report")
    (report / "report.html").write_text(re.sub(r' data-reader-group="\d+"', "", page))
    forget(["nobody"], report)
    assert "Example rankings" not in (report / "report.html").read_text()

    (report / "report.html").write_text(page + "<p>A note of mine</p>")
    assert "its examples stay" in forget([user], report).err
    assert (report / "report.html").read_text() == page + "<p>A note of mine</p>"


def test_user_vectors_become_zeros_and_nobody_elses_number_changes(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/1-unfinished/runs/lstur", tmp_path / "run")
    run = Run.open(folder)
    ids = tables.read_table(run.location, run.record.maps["users"])["id"]
    before = {file: load_file(file) for file in folder.rglob("*.safetensors")}
    forget([ids[1].as_py(), ids[4].as_py()], folder)
    for file, tensors in before.items():
        assert tensors["user.long_term"][[2, 5]].any()
        tensors["user.long_term"][[2, 5]] = 0
        np.testing.assert_equal(load_file(file), tensors)
    asked = pa.chunked_array([[*ids.to_pylist()[:6], None]])
    assert IdMap.of(Run.open(folder), "users").numbers(asked).tolist() == [1, 0, 3, 4, 0, 6, 0]
    assert files_that_name(ids[1].as_py(), folder) == []


def test_each_row_group_keeps_its_other_rows(tmp_path):
    root = Location.of(tmp_path)
    file = tables.write_table(root, "t", pa.table({"n": range(10)}), group_rows=3)
    left = write_without(root, file, np.array([0, 3, 4, 5]))
    groups = [tables.read_group(root, left, n)["n"].to_pylist() for n in range(3)]
    assert groups == [[1, 2], [6, 7, 8], [9]] and left.group_sizes() == [2, 3, 1]


@pytest.mark.parametrize(
    ("user", "content", "is_theirs"),
    [
        ("U7", "U7\tN1\tyesterday", True),
        ("U7", "U77\tN1\tyesterday", False),
        ("U7", "impression U7@1709294400 of user U7: 6,000 articles", True),
        ("a b", "x;a b;N1", True),
        ("7", '{"user_id":7,"news_id":', True),
        ("7", "7.0\tN1", True),
        ("1", "5\tU2\t2024-01-01 12:1\tN3-1 N4-0", False),
        ("al-1", "/read?reader=al-1&page=2", True),
    ],
)
def test_a_malformed_row_is_theirs_if_it_holds_their_id(user, content, is_theirs):
    assert Forgotten().adding([user]).named_in(pa.array([content])).tolist() == [is_theirs]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("ids.txt", b"U1\r\n\r\nU2\r\nU1", []),
        ("ids.csv", "\ufeffRequests\nasked;User ID\nmay;U1\nmay;\njune; U2\n".encode(), []),
        ("ids.jsonl.gz", gzip.compress(b'{"uid": "U1"}\n{"uid": "U2"}'), ["--column=user_id=uid"]),
    ],
)
@pytest.mark.parametrize("stored", [1], indirect=True)
def test_the_table_is_read_as_people_save_it(stored, name, content, flags):
    (stored / name).write_bytes(content)
    told = bigfair("forget", stored / "runs/nrms", "--users", stored / name, *flags).out
    assert "Found 2 of the table's 2 readers." in told


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_bad_input_is_refused_before_anything_changes(stored, tmp_path):
    before, table = files_below(stored), tmp_path / "ids.csv"
    for content, places, cause in [
        ("user_id\n", [], "holds no user_id"),
        ("name,day\nU1,may\n", [], "has no column user_id"),
        ("user_id,day\nU1,may,3\n", [], "line 2: not 2 columns"),
        ("U1", [stored / "typo"], "no such file or folder"),
        ("U1", [stored / "news.csv"], "holds no dataset"),
    ]:
        table.write_text(content)
        assert cause in refused("forget", stored / "dataset", *places, "--users", table)
    assert files_below(stored) == before


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_a_place_that_is_busy_or_linked_fails_and_the_others_are_done(stored, tmp_path):
    shutil.move(stored / "runs/naml/scores", tmp_path / "elsewhere")
    (stored / "runs/naml/scores").symlink_to(tmp_path / "elsewhere")
    (stored / "dataset/samples/mine.csv").write_text("U1")
    with locked(Location.of(stored / "runs/nrms"), "run"):
        outcome = forget(["U1"], stored, status=2)
    assert "may still be in 2 of" in outcome.err
    assert "another job is writing" in outcome.err and "is a link" in outcome.err
    left = files_that_name("U1", stored)
    assert [path for path in left if not path.startswith("runs/nrms")] == [
        "dataset/samples/mine.csv"
    ]


@pytest.mark.parametrize("stored", [2], indirect=True)
def test_all_readers_may_go_and_the_dataset_still_opens(stored):
    forget({row["user_id"] for row in all_impressions(stored / "dataset").values()}, stored)
    assert bigfair("stats", stored / "dataset", "--json").json()["all"]["impressions"] == 0


def test_a_log_loses_their_events_also_those_of_a_slow_upload_and_later_ones(tmp_path, monkeypatch):
    log, day = ServiceLog(Location.of(tmp_path / "log")), date(2024, 3, 1)
    users = ["reader-one", None, "reader-two", "reader-one"]
    events = pa.table({"user_id": users, "news_id": ["A", "B", "C", "D"]})
    log.add_events("1-a", day, events)
    log.add_events("2-a", day, events[:1])
    folder, write = tmp_path / "log/events/day=2024-03-01", Location.write
    shutil.copy(folder / "1-a.parquet", folder / "3-a.parquet.0123abcd.partial")

    def upload_that_outlasts_forget(file, content):
        monkeypatch.undo()
        assert "removed events: 3" in forget(["reader-one"], tmp_path / "log").out
        write(file, content)

    monkeypatch.setattr(Location, "write", upload_that_outlasts_forget)
    log.add_events("4-a", day, events)
    pq.write_table(events, folder / "5-a.parquet")  # Such an upload, whose writer was then killed.
    log.add_events("5-a", day, events)
    log.add_events("6-a", day, events)
    assert files_that_name("reader-one", tmp_path / "log") == []
    assert pq.read_table(folder)["news_id"].to_pylist() == ["B", "C"] * 4


def test_it_waits_for_a_night_and_then_covers_what_that_has_made(stored, tmp_path):
    user, store = a_tested_reader(stored), tmp_path / "store"
    shutil.copytree(stored / "dataset", store / "dataset")
    (tmp_path / "ids.txt").write_text(user)
    with locked(Location.of(store), "store"), open(tmp_path / "told", "w") as told:
        command = [
            sys.executable,
            "-m",
            "bigfair.cli",
            "forget",
            store,
            "--users",
            tmp_path / "ids.txt",
        ]
        before, process = files_below(store), subprocess.Popen(command, stdout=told, stderr=told)
        wait_for(lambda: process.poll() is not None or "Waiting" in Path(told.name).read_text())
        assert files_below(store) == before
        shutil.copytree(stored / "runs", store / "runs")
    assert process.wait(120) == 0 and files_that_name(user, store) == []


def test_a_job_that_was_reading_meanwhile_is_not_told_to_copy_the_files_back(stored):
    opened = Dataset.open(stored / "dataset")
    forget([a_tested_reader(stored)], stored / "dataset")
    with pytest.raises(InputError, match="repeat the command") as refusal:
        [tables.read_table(opened.location, part.impressions) for part in opened.manifest.parts]
    assert "copy" not in str(refusal.value).lower()

"""The whole pipeline goes on after `forget`, and `forget` goes on after a kill."""

import itertools
import os
import shutil
import signal
from datetime import date, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import newsroom
from bigfair import Recommender, api
from bigfair.inputs.rows import FORGOTTEN
from bigfair.store import Dataset, tables
from bigfair.store.location import Location
from bigfair.store.manifest import SPLITS
from bigfair.store.run import Run
from bigfair.store.service import EVENTS, MERGES, ServiceLog, erased_id
from support import (
    BEHAVIORS,
    bigfair,
    config_file,
    files_below,
    impressions_of,
    mind_folder,
    refused,
    released_command,
    stored_training,
)
from traces import files_that_name, forget

pytestmark = pytest.mark.slow

USER, OTHER = "reader-U0-x", "reader-U1-x"


def night(folder, store, until, backbone):
    flags = ["--test-days", 1, "--segment", "device", "--tokenizer", backbone, "--until", until]
    tables = ["--events", folder / "events.csv", "--news", folder / "news.parquet"]
    return bigfair("etl", "events", *tables, *flags, "--out", store / "dataset")


@pytest.fixture(scope="module")
def nights(tmp_path_factory, backbone, tiny):
    """Two nights' dataset, with a run of each kind, a report, a model and outputs."""
    folder = tmp_path_factory.mktemp("nights")
    store, views = folder / "store", newsroom.events()
    views["user_id"] = "reader-" + views["user_id"] + "-x"
    # Clicks come after their views, so that the dataset keeps their waits.
    views["time"] += pd.to_timedelta(views["clicked"] * 5, unit="s")
    malformed = [f"N1,True,{user},I0,never,,\nN1,{user}\n" for user in (USER, OTHER)]
    (folder / "events.csv").write_text(views.to_csv(index=False) + "".join(malformed))
    newsroom.news().to_parquet(folder / "news.parquet")
    for until in ("2024-03-04", "2024-03-05"):
        night(folder, store, until, backbone)
    small = config_file(folder / "small.toml", embedding_size=8, hidden_size=8, attention_heads=2)
    lstur = ["--model", "lstur", "--config", small, "--max-steps", 10, "--eval-every", 5]
    for name, flags in (("lstur", lstur), ("ranked", [*tiny, *newsroom.FLAGS])):
        bigfair("train", store / "dataset", "--out", store / "runs" / name, *flags)
        bigfair("score", store / "runs" / name, "--front-page")
    api.evaluate(store / "runs/lstur", out=store / "report")
    api.promote(api.export(store / "runs/lstur", store / "models/a"), to=store / "production")
    api.predict(store / "runs/lstur", store / "scores.parquet")
    shutil.copytree(store, folder / "untouched")
    return folder


@pytest.fixture
def store(nights):
    """Runs name their dataset by its path, so each test has it at the same one."""
    shutil.rmtree(nights / "store")
    return shutil.copytree(nights / "untouched", nights / "store")


def test_every_stage_goes_on_and_the_next_night_does_not_bring_them_back(
    nights, store, backbone, tiny
):
    asked = {"history": ["N1"], "candidates": ["N40", "N41", "N42"]}
    model = Recommender.load(store / "production")
    was = {user: list(model.score(**asked, user_id=user)) for user in (USER, OTHER, None)}
    assert was[USER] != was[None]

    forget([USER], store)
    assert files_that_name(USER, store) == []
    assert Dataset.open(store / "dataset").rejected().count_rows() == 2
    Dataset.open(store / "dataset", 1).require_intact()
    model = Recommender.load(store / "production")
    now = {user: list(model.score(**asked, user_id=user)) for user in was}
    assert now == was | {USER: was[None]}

    runs = [store / "runs/lstur", store / "runs/ranked"]
    told = bigfair("evaluate", *runs, "--front-page", "--by", "device", "--out", store / "report")
    assert "Scoring" not in told.err
    bigfair("export", runs[0], "--out", store / "models/a")
    bigfair("export", runs[1], "--out", store / "models/b")
    stored = pq.read_table(store / "scores.parquet")
    api.predict(runs[0], store / "scores.parquet")
    assert pq.read_table(store / "scores.parquet") == stored

    settled = Dataset.open(store / "dataset").manifest.parts[:2]
    night(nights, store, "2024-03-06", backbone)
    manifest = Dataset.open(store / "dataset").manifest
    assert manifest.parts[:2] == settled
    with open(nights / "events.csv") as lines:
        assert manifest.noted[FORGOTTEN] == sum(USER in line for line in lines)
    for run in runs:
        warm = ["--init-from", run, "--out", store / "warm" / run.name, "--max-steps", 2]
        bigfair("train", store / "dataset", *warm)
    assert files_that_name(USER, store) == []


def test_a_killed_command_is_repeated_to_the_same_end(nights, store):
    def contents():
        files = files_below(store)
        # Salts are drawn anew, and spare copies of a record are numbered by how often it was written.
        spare = ("runs/lstur/versions", "report/.bigfair-report")
        return {
            path: content
            for path, content in files.items()
            if not path.endswith("forgotten.json") and not path.startswith(spare)
        }

    shutil.rmtree(store / "runs/ranked")
    readers = Dataset.open(store / "dataset").impressions("test").to_table()["user_id"].unique()
    users, start = readers.to_pylist()[::2], shutil.copytree(store, nights / "start")
    assert "examples: " in forget(users, store).out
    expected = contents()
    for changes in itertools.count():
        shutil.rmtree(store)
        shutil.copytree(start, store)
        if not killed_after(changes, lambda: forget(users, store)):
            break
        for version in (None, 1):
            Dataset.open(store / "dataset", version).require_intact()
        assert "not as bigfair wrote it" not in forget(users, store).err
        assert contents() == expected, changes
    assert changes > 50


def killed_after(changes, work):
    """Run it in a child that gets SIGKILL just before its next change of a file."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    made = itertools.count()

    def deadly(change):
        def counted(*arguments):
            if next(made) == changes:
                os.kill(os.getpid(), signal.SIGKILL)
            return change(*arguments)

        return counted

    os.fsync, Location.remove = deadly(os.fsync), deadly(Location.remove)
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def test_an_unfinished_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_training(tmp_path))
    run = Run.open("runs/lstur")
    user = tables.read_table(run.location, run.record.maps["users"])["id"][0].as_py()
    forget([user], os.path.abspath("dataset"), "runs")
    outcome = bigfair(*released_command("lstur", "runs/lstur"))
    assert "from step 8" in outcome.err and "finished at step 20" in outcome.out
    assert files_that_name(user, "runs") == []


def test_a_large_day_takes_signals_anew_in_its_uneven_row_groups(tmp_path, backbone, tiny):
    logs, dataset, run = tmp_path / "logs", tmp_path / "dataset", tmp_path / "run"
    bigfair("simulate", "--out", logs, "--users", 30_000, "--articles", 600)
    splits = ["--train", logs / "train", "--test", logs / "dev", "--tokenizer", backbone]
    bigfair("etl", "mind", *splits, "--out", dataset)
    flags = [*tiny, "--popularity", "--max-steps", 2]
    bigfair("train", dataset, "--out", run, *flags)
    bigfair("score", run)
    user = Dataset.open(dataset).impressions("test").head(1)["user_id"][0].as_py()
    forget([user], dataset, run)
    assert any(part.impressions.uneven_groups for part in Dataset.open(dataset).parts("test"))
    assert "Scoring" not in bigfair("evaluate", run).err
    assert "forgotten" in refused("predict", run, "--out", tmp_path / "prediction.zip")
    bigfair("etl", "popularity", dataset, "--popularity-delay", "30m")
    bigfair("train", dataset, "--out", tmp_path / "later", *flags)
    bigfair("evaluate", tmp_path / "later")


def test_a_copied_list_keeps_them_out_of_a_new_dataset(tmp_path, backbone):
    rows = [*BEHAVIORS, ["4", "U3", *BEHAVIORS[2][2:]], ["99", "U1", "never", "", "N1-1"]]
    splits = ["--train", mind_folder(tmp_path / "log", rows), "--test", tmp_path / "log"]
    build = ["etl", "mind", *splits, "--tokenizer", backbone, "--max-rejected", 0.5, "--out"]
    bigfair(*build, tmp_path / "old")
    forget(["U1"], tmp_path / "old")
    (tmp_path / "new").mkdir()
    shutil.copy(tmp_path / "old/forgotten.json", tmp_path / "new")
    bigfair(*build, tmp_path / "new")
    assert files_that_name("U1", tmp_path / "new") == []
    new = Dataset.open(tmp_path / "new")
    assert new.manifest.noted[FORGOTTEN] == 2 * sum(row[1] == "U1" for row in rows)
    kept = sum(len(impressions_of(new, split)) for split in SPLITS)
    assert kept == 2 * sum(row[1] != "U1" for row in rows)


def test_a_merged_visitor_leaves_no_readable_id_in_their_accounts_rows(tmp_path, backbone, tiny):
    """Their views have no impression id, so the ETL makes one from the reader's."""
    log, out = ServiceLog(Location.of(tmp_path / "log")), tmp_path / "dataset"
    readers = {"cookie-one": "account-one", "cookie-two": erased_id("account-two")}
    views = [
        {"time": datetime(2024, 3, day), "user_id": user, "news_id": f"N{2 * day + clicked}"}
        | {"clicked": bool(clicked), "click_alone": False}
        for day in range(1, 7)
        for user in (*readers, "kept")
        for clicked in (0, 1)
    ]
    log.add_events("1-a", date(2024, 3, 1), pa.Table.from_pylist(views, EVENTS))
    merges = [[datetime(2024, 3, 7)] * 2, list(readers), list(readers.values())]
    log.add_merges("2-a", pa.table(merges, schema=MERGES))
    newsroom.news().to_parquet(tmp_path / "news.parquet")
    flags = ["--events", tmp_path / "log/events", "--news", tmp_path / "news.parquet", "--out", out]
    bigfair("etl", "events", *flags, "--tokenizer", backbone, "--test-days", 1)

    bigfair("train", out, "--out", run := tmp_path / "run", *tiny, "--max-steps", 1)
    bigfair("score", run)
    assert files_that_name("cookie-two", run)
    forget(["account-two"], run)  # Only its dataset knows of the merge.
    assert files_that_name("cookie-two", run) == []

    def readers_left():
        return {row["user_id"] for row in impressions_of(Dataset.open(out), "test").values()}

    assert "erase the accounts too" in forget(["cookie-one"], out).err
    assert files_that_name("cookie-one", out) == [] and "account-one" in readers_left()
    forget(["account-one", "account-two"], out)
    assert readers_left() == {"kept"}

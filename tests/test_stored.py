"""What each format version stored must still open. Never regenerate the files in tests/stored.

A folder's number is the newest format of its dataset or run, but that 4 has a service's state of
format 3, and its log.
"""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.core.hashing import key_of, keys_of
from bigfair.serve.options import ServeOptions
from bigfair.serve.worker import Worker
from bigfair.signals.live.limits import RecentReports
from bigfair.signals.live.observations import Observations
from bigfair.signals.live.tallies import cell_of
from bigfair.signals.totals import VIEW
from bigfair.store import Dataset
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location
from bigfair.store.migrations import events_with_whole_ids
from bigfair.store.model import ModelFolder
from bigfair.store.production import Production
from bigfair.store.run import Run
from grids import grid
from local_service import LocalService
from support import (
    ROOT,
    assert_losses_as_stored,
    bigfair,
    config_file,
    impressions_of,
    logged_steps,
    refused,
    released_command,
    stored_training,
)


@pytest.fixture
def stored(request, tmp_path):
    version = getattr(request, "param", 1)
    return shutil.copytree(ROOT / f"tests/stored/{version}", tmp_path / "stored")


@pytest.mark.parametrize(
    ("stored", "model"),
    [
        *((1, model) for model in ("naml", "lstur", "nrms")),
        # The run in 4-packed was scored by release 0.3.0, on its own dataset of the same log.
        *((folder, "plm-nr") for folder in (1, 2, 3, "3-erased", "4-packed")),
    ],
    indirect=["stored"],
)
def test_a_stored_run_gives_the_scores_that_it_gave(stored, model):
    run = Run.open(stored / "runs" / model)
    scores = run.scores(Dataset.open(stored / "dataset").identity("test"), 1)
    before = scores.read()["scores"].to_pylist()
    scores.location.remove()
    bigfair("score", run.location, "--dataset", stored / "dataset")
    np.testing.assert_allclose(scores.read()["scores"].to_pylist(), before, rtol=1e-4, atol=1e-5)


def test_a_stored_state_resumes(stored):
    run = Run.open(stored / "runs/plm-nr")
    settings = {
        name: value for name, value in run.record.settings.items() if value not in (None, {})
    }
    config = config_file(stored / "settings.toml", **settings)
    outcome = bigfair("train", stored / "dataset", "--out", run.location, "--config", config)
    assert "from step 1" in outcome.err
    assert "finished at step 1" in outcome.out


@pytest.mark.parametrize(
    ("case", "stage"),
    grid(["plm-nr", "lstur"], [0, 2, 3], quick=[("plm-nr", 2), ("plm-nr", 3), ("lstur", 0)]),
)
def test_an_unfinished_run_goes_on_as_its_own_release_did(tmp_path, monkeypatch, case, stage):
    monkeypatch.chdir(stored_training(tmp_path))
    run = f"runs/{case}"
    before = logged_steps(run)
    outcome = bigfair(*released_command(case, run), "--zero-stage", stage)
    assert "from step 8" in outcome.err and "finished at step 20" in outcome.out
    assert 0 < before < logged_steps(run)
    assert_losses_as_stored(run, case, 2e-5)


@pytest.mark.parametrize("case", ["plm-nr-3", "fast-3"])
def test_so_does_an_unfinished_run_of_format_3(tmp_path, monkeypatch, case):
    """Its `fast` had a backward share, and goes on with the exact step, so with other losses."""
    monkeypatch.chdir(stored_training(tmp_path))
    shutil.copytree(ROOT / "tests/stored/3-unfinished", ".", dirs_exist_ok=True)
    outcome = bigfair(*released_command(case, f"runs/{case}"))
    assert "from step 8" in outcome.err and "finished at step 20" in outcome.out
    if "fast" not in case:
        assert_losses_as_stored(f"runs/{case}", case, 2e-5)


def test_a_stored_pack_gives_each_split_the_impressions_of_its_days():
    folder = ROOT / "tests/stored/4-packed"
    dataset, log = Dataset.open(folder / "dataset"), pd.read_csv(folder / "events.csv")
    assert all(part.impressions.pack for part in dataset.manifest.parts)
    shown = log.groupby("impression_id")["news_id"].agg(list)
    ends = {"train": range(120), "valid": range(120, 124), "test": range(124, 128)}
    for split, numbers in ends.items():
        stored = {key: row["candidates"] for key, row in impressions_of(dataset, split).items()}
        assert stored == {f"I{number}": shown[f"I{number}"] for number in numbers}


@pytest.mark.parametrize("folder", ["dataset", "runs/plm-nr"])
def test_a_stored_list_still_knows_its_erased_reader(folder):
    forgotten = Forgotten.read(Location.of(ROOT / "tests/stored/3-erased" / folder))
    assert forgotten.among(pa.array(["reader-0", "reader-1"])).tolist() == [True, False]


def test_a_stored_production_folder_keeps_its_models_and_each_readers_arm():
    folder = ROOT / "tests/stored/3-production"
    production = Production.read(Location.of(folder))
    models = [*production.withdrawn, *production.models, *production.candidates]
    assert [each.local for each in models] == [folder.parent / f"{n}/model" for n in (1, 2, 3)]
    arms = json.loads((folder / "arms.json").read_text())
    assert {user: production.experiment.assign(user)[0] for user in arms} == arms


def test_ids_that_format_1_kept_as_floats_become_whole():
    ids = {"user_id": ["7.0", "7.5", None], "impression_id": ["7.0@12", "70", "07.0"]}
    table = pa.table(ids | {"news_ids": ["1.0\n2,00\nN3.0", "1.05", "-4.0"]})
    assert events_with_whole_ids(table).to_pydict() == {
        "user_id": ["7", "7.5", None],
        "impression_id": ["7@12", "70", "07.0"],
        "news_ids": ["1\n2\nN3.0", "1.05", "-4"],
    }


def test_a_stored_dataset_takes_another_day(stored):
    (stored / "day.csv").write_text("user_id,news_id,time,clicked\nU0,NEW,2024-03-05 12:00,1\n")
    tables = ["--events", stored / "day.csv", "--news", stored / "news.csv", "--test-days", 1]
    outcome = bigfair(
        "etl", "events", *tables, "--tokenizer", stored / "runs/plm-nr", "--out", stored / "dataset"
    )
    assert "100% of its news ids are not in" in outcome.err
    [impression] = impressions_of(Dataset.open(stored / "dataset"), "test").values()
    assert impression["history"] == ["N1", "N2", "N3", "N4"]
    assert Dataset.open(stored / "dataset", 1).samples().count_rows() == 12


def test_a_stored_dataset_takes_popularity_and_its_runs_keep_their_scores(stored):
    train = ["train", stored / "dataset", "--init-from", stored / "runs/plm-nr", "--popularity"]
    assert "bigfair etl popularity" in refused(*train, "--out", stored / "new")
    before = Dataset.open(stored / "dataset").identity("test")
    bigfair("etl", "popularity", stored / "dataset")
    assert "finished" in bigfair(*train, "--out", stored / "new", "--max-steps", 1).out
    assert Dataset.open(stored / "dataset", 1).identity("test") == before


def test_a_dataset_with_only_three_signals_serves_the_adaptive_mix_and_takes_the_rest(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(stored_training(tmp_path))
    train = released_command("plm-nr", "run")
    assert "bigfair etl popularity" in bigfair(*train, "--max-steps", 2).err
    bigfair("etl", "popularity", "dataset")
    before, after = Dataset.open("dataset", 1), Dataset.open("dataset")
    assert (before.manifest.format_version, after.manifest.format_version) == (1, 4)
    for old, new in zip(
        *(impressions_of(each, "test").values() for each in (before, after)), strict=True
    ):
        np.testing.assert_allclose(np.array(new["signals"])[:, :3], old["signals"], atol=5e-3)
    # It never saw the details, so they must not move its scores.
    bigfair("score", "run")
    bigfair("score", "run", "--dataset", "dataset")
    scores = (Run.open("run").scores(each.identity("test"), 2).read() for each in (before, after))
    np.testing.assert_allclose(
        *(np.concatenate(each["scores"].to_pylist()) for each in scores), atol=5e-3
    )


@pytest.mark.parametrize("stored", [1, 2, 3, "3-erased", "4-served"], indirect=True)
def test_a_stored_model_recommends_what_it_did(stored):
    expected = json.loads((stored / "recommendations.json").read_text())["recommendations"]
    asked = ["--history", "N1", "--json"]
    if not ModelFolder.open(stored / "model").record.has_ranker:  # Its front page was its scores.
        asked += ["--candidates", ",".join(each["news_id"] for each in expected)]
    ours = bigfair("recommend", stored / "model", *asked).json()
    assert ours["recommendations"] == [pytest.approx(each, abs=1e-5) for each in expected]


@pytest.mark.parametrize("stored", [2], indirect=True)
def test_a_stored_service_goes_on_with_its_counts_and_articles(stored):
    served = stored / "served"
    replica = Worker(
        ServeOptions(str(served / "production"), state=str(served / "state.db"))
    ).replica
    recommender, expected = (
        replica.model.recommender,
        json.loads((served / "scores.json").read_text()),
    )
    asked = {"top": None, "user_id": "U1", "time": "2024-03-05T13:00"}
    scores = {e.news_id: e.score for e in recommender.recommend(["N1"], list(expected), **asked)}
    assert scores == pytest.approx(expected, abs=1e-5)
    listed = {each.news_id for each in recommender.recommend(["N1"], **asked)}
    assert expected.keys() - listed in ({"S0"}, {"S1"})  # They have one title.


@pytest.mark.parametrize("stored", [3], indirect=True)
def test_a_stored_service_goes_on_with_its_pages_contexts_and_visits(stored):
    served = stored / "served"
    replica = Worker(
        ServeOptions(str(served / "production"), state=str(served / "state.db"))
    ).replica
    expected = json.loads((served / "scores.json").read_text())
    asked = {
        "user_id": "U1",
        "time": "2024-03-05T13:00",
        "page": "N140",
        "context": {"device": "phone"},
    }
    scores = replica.model.recommender.score(["N1"], list(expected), **asked)
    assert scores == pytest.approx(list(expected.values()), abs=1e-5)


@pytest.mark.parametrize("stored", [4], indirect=True)
def test_a_stored_service_goes_on_with_its_rules_histories_and_log(stored):
    with closing(sqlite3.connect(stored / "state.db")) as database, database:
        database.execute("UPDATE readers SET expires = 1e18")
    places = {"state": str(stored / "state.db"), "log": str(stored / "log")}
    settings = ServeOptions(model=str(ROOT / "tests/stored/3/model"), **places)
    worker = Worker(settings)
    asked = {"user_id": "U1", "time": "2024-03-05T13:00", "page": "N140"}
    candidates = ["S0", "S1", "S2", "N141", "N142", "N143"]
    best = worker.replica.answering.recommender.recommend(
        ["N1"], candidates, context={"device": "phone"}, **asked
    )
    expected = json.loads((stored / "recommendations.json").read_text())
    assert best.to_dicts() == [pytest.approx(each, abs=1e-5) for each in expected]
    assert worker.histories.of("U1").before(None) == (["S0", "S2"], 2)
    worker.log_writer.write()
    logged = pq.read_table(stored / "log/events")["news_id"].to_pylist()
    assert logged == ["S0", "early", "S1", "early", "S2", "early"]


@pytest.mark.parametrize("stored", ["4-served"], indirect=True)
def test_a_stored_service_logs_its_late_events_and_knows_its_request_ids(stored):
    service = LocalService(stored / "model", stored)
    answer = json.loads((stored / "answer.json").read_text())
    assert service.served(answer).model == answer["model"]
    logged = [(row["time"].day, row["click_alone"]) for row in service.logged()]
    assert logged == [(4, False), (4, True), (5, False)]


@pytest.mark.parametrize("stored", ["4-edited"], indirect=True)
@pytest.mark.parametrize("without", ["state.db", "log"])
def test_a_stored_state_and_a_stored_log_each_keep_edits_and_erasures(stored, without):
    (stored / without).rename(stored / "away")
    service = LocalService(ROOT / "tests/stored/1/model", stored)
    [listed] = service.ask(candidates=["N1", "N2", "N3"])["recommendations"]
    assert listed["title"] == "Corrected"
    click = {"user_id": "erased", "news_id": "N1", "time": "2024-03-05T12:00", "clicked": True}
    assert service.tell(click)["reasons"]["erased"] == 1


@pytest.mark.parametrize("stored", [3], indirect=True)
def test_stored_front_pages_are_evaluated_as_they_are(stored):
    told = bigfair(
        "evaluate",
        stored / "runs/plm-nr",
        "--dataset",
        stored / "dataset",
        "--front-page",
        "--json",
    )
    assert (
        "Replaying" not in told.err
        and told.json()["runs"][0]["front_page"]["overall"]["clicks"] == 24
    )


def test_a_snapshot_of_format_1_keeps_what_its_readers_had_done():
    """It held each report's minute, where format 2 holds the event's microsecond."""
    noon, view = 28_494_000, cell_of(key_of("N1"), VIEW)  # 2024-03-05, in minutes
    readers = RecentReports("readers")
    readers.add(key_of(f"{noon // 1_440}\0U1"), [(view, noon + 10)])
    arrays = {n: a for n, a in Observations().to_arrays().items() if not n.startswith("visits/")}
    restored = Observations.from_arrays(arrays | readers.to_arrays())
    for minutes, reported in ((10, 0), (11, 1)):
        own = restored.visit("U1", (noon + minutes) * 60_000_000).figures_of(keys_of(["N1"]))
        assert own.tolist() == [[1, 0, 60 * minutes, reported, 0]]

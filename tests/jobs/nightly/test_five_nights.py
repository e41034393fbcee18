"""The nightly job, unattended, on simulated logs and beside a live service."""

import json
from datetime import date

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from bigfair.store import Dataset
from bigfair.store.model import ModelFolder
from live_service import Service, asked_all_along, eventually
from support import bigfair

pytestmark = pytest.mark.slow


def lose_the_clicks_of(day, logs):
    for file in (logs / "events").rglob("*.parquet"):
        events = pq.ParquetFile(file).read()
        is_lost = pc.equal(events["time"].cast("date32"), day)
        clicked = pc.and_not(events["clicked"].cast("bool"), is_lost).cast(events["clicked"].type)
        pq.write_table(events.drop_columns("clicked").append_column("clicked", clicked), file)


def test_of_five_nights_only_the_sound_ones_reach_production(nights, backbone, tiny, tmp_path):
    logs, store = tmp_path / "logs", nights.store
    bigfair("simulate", "--out", logs, "--users", 2000, "--format", "events", "--days", 9)
    lose_the_clicks_of(date(2019, 11, 14), logs)

    def night(day, status, signals="ranker = true"):
        options = f"""
            refit = true
            [etl]
            since = 2019-11-09
            test_days = 1
            tokenizer = "{backbone}"
            cold_threshold = 10 # A gate needs 30 cold readers on the test day.
            [evaluate]
            min_cold_auc = 0.4
            max_unfairness = 0.1
            max_auc_drop = 0.05
            [train]
            config = "{tiny[1]}"
            backbone = "{backbone}"
            last_days = 3
            max_steps = 20
            eval_every = 10
            {signals}
        """
        return nights.really(logs, options, f"--day={day}" if day else "--back", status)

    def assert_serves(day):
        expected = ModelFolder.open(store / "models" / day).record.identity
        eventually(lambda: service.model() == expected)
        assert ModelFolder.open(store / "production").record.identity == expected

    night("2019-11-14", 0, "popularity = true\nranker = false")
    assert "nothing to do" in night("2019-11-14", 0)
    with (
        Service(store / "production") as service,
        asked_all_along(service.ready(), 0.2) as statuses,
    ):
        service.call("PUT", "/news", {"news": [{"news_id": "added", "title": "Pasta"}]})
        assert "no clicks" in night("2019-11-15", 3).lower()
        assert Dataset.open(store / "dataset").manifest.version == 1
        assert_serves("2019-11-14")
        night("2019-11-16", 0)
        days = Dataset.open(store / "dataset").manifest.parts
        assert {part.split for part in days if part.day.day == 14} == {"none"}
        assert_serves("2019-11-16")
        without_signals = night("2019-11-17", 3, "popularity = false\nranker = false")
        assert "--max-auc-drop 0.05 failed" in without_signals
        assert (store / "reports/2019-11-17/report.html").exists()
        assert_serves("2019-11-16")
        night("2019-11-18", 0)
        assert_serves("2019-11-18")
        night(None, 0)
        assert "was withdrawn" in night("2019-11-18", 3)
        assert_serves("2019-11-16")
        assert service.call("POST", "/recommend", {"history": ["added"]})["unknown"] == []
    print(f"{len(statuses):,} requests")
    assert set(statuses) == {200}
    assert sorted(each.name[-2:] for each in (store / "models").iterdir()) == ["14", "16", "18"]
    assert json.loads((store / "models/2019-11-18/model.json").read_text())["settings"]["refit"]

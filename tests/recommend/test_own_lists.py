"""A log of bigfair's own lists: what is counted of it, what an export learns, and the night's gate."""

import shutil
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import newsroom
from bigfair import Recommender
from bigfair.core.hashing import digest_of, key_of
from bigfair.recommend.ranker.growing import pool_sample
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.observations import Observations
from bigfair.signals.totals import CLICK, VIEW
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.model import FRONT_PAGE_FILE, MODEL_FILE, ModelFolder
from bigfair.store.production import Production
from bigfair.store.run import Run
from local_service import LocalService
from support import bigfair

BURST_AT = newsroom.START + timedelta(days=4, hours=12)


@pytest.fixture(scope="module")
def own_site(tmp_path_factory, backbone):
    """Half of the newsroom's visits, as our lists. Elsewhere, only a robot clicks an old story."""
    views = newsroom.events()
    views = views[views["impression_id"].str.contains("[02468]-")]
    views = views.assign(impression_id="r1." + views["impression_id"])
    burst = [
        {"news_id": "N0", "clicked": True, "time": BURST_AT, "impression_id": f"B{n}"}
        for n in range(50)
    ]
    return newsroom.build(
        tmp_path_factory.mktemp("own"), pd.concat([views, pd.DataFrame(burst)]), backbone
    )


@pytest.fixture(scope="module")
def model(ranked, own_site, tmp_path_factory):
    out = tmp_path_factory.mktemp("learned") / "model"
    bigfair("export", ranked, "--dataset", own_site, "--out", out)
    return out


def test_our_lists_teach_the_trees_nothing_and_a_burst_counts_as_three_clicks(
    ranked, own_site, model
):
    vocabulary = Run.open(ranked).forests().vocabulary
    assert pool_sample(Dataset.open(own_site), "train", 1_000, vocabulary) == []
    counter = PopularityCounter(Recommender.load(model).counter.exported, 600, Observations())
    counts = counter.counts_at(int(BURST_AT.timestamp()) // 60 + 11)
    assert len(counts.keys) > 100
    sums = counts.elsewhere().past(np.array([key_of("N0"), key_of("N150")]), np.zeros((2, 5))).sums
    assert counts.views(np.array([key_of("N150")])) > 10
    assert sums[:, [CLICK, VIEW], 0] == pytest.approx(np.array([[3, 3], [0, 0]]), abs=0.01)


def test_an_export_learns_that_these_readers_seldom_click_what_they_have_skipped(model):
    assert ModelFolder.open(model).front_page().weights["skipped"] < -0.3


def test_a_new_service_starts_from_the_exports_rates(model, tmp_path):
    served = LocalService(model, tmp_path).ask(history=["N140"])["recommendations"]
    recommender = Recommender.load(model)
    assert recommender.counter.observed.rates.own_skips > 5_000
    assert served == [pytest.approx(each) for each in recommender.recommend(["N140"]).to_dicts()]


def test_a_front_page_is_held_against_the_starters_and_a_worse_one_is_refused(
    model, own_site, site, backbone, tmp_path
):
    newsroom.news()[:30].to_parquet(tmp_path / "news.parquet")
    starter, production = tmp_path / "starter", tmp_path / "production"
    bigfair("export", "--news", tmp_path / "news.parquet", "--backbone", backbone, "--out", starter)
    bigfair("promote", starter, "--to", production)

    def promote(candidate, dataset, status):
        told = bigfair(
            "promote", candidate, "--to", production, "--dataset", dataset, status=status
        )
        assert (Production.read(Location.of(production)).model.name == candidate.name) == (
            not status
        )
        return told.err

    worse = ModelFolder.open(shutil.copytree(model, tmp_path / "worse"))
    content = replace(worse.front_page(), weights={"story": 1, "skipped": 1}).to_bytes()
    (worse.location / FRONT_PAGE_FILE).write(content)
    digests = worse.record.digests | {FRONT_PAGE_FILE: digest_of(content)}
    worse.record.model_copy(update={"digests": digests}).write(worse.location / MODEL_FILE)
    assert "its front page is worse" in promote(tmp_path / "worse", own_site, status=3)
    assert "gives the clicked stories +" in promote(model, own_site, status=0)
    assert "are not compared" in promote(tmp_path / "worse", site, status=0)

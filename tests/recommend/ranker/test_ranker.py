"""`train --ranker` on a made-up site, from its logs to its answers."""

import shutil
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import newsroom
from bigfair import Recommender, api
from bigfair.core.errors import InputError
from bigfair.recommend.ranker.impressions import ListReader
from bigfair.store import Dataset
from bigfair.store.run import Run, default_step
from live_service import Service
from replay import events_of, first_test_day, question_of, replay, without_the_test
from support import ROOT, assert_same_run, bigfair, on_ranks, refused


@pytest.fixture(scope="module")
def model(ranked, site):
    """Its counts end before the test day."""
    earlier = without_the_test(Dataset.open(site), ranked.parent / "earlier")
    bigfair("export", ranked, "--dataset", earlier, "--out", ranked.parent / "model")
    return ranked.parent / "model"


@pytest.fixture(scope="module")
def day(ranked):
    return first_test_day(Run.open(ranked))


@pytest.fixture(scope="module")
def informed(model, day):
    """It has been told of the whole test day."""
    recommender = Recommender.load(model)
    recommender.observe([event for impression in day for event in events_of(impression)])
    return recommender


def scores_for(recommender, impression, **changes):
    asked = question_of(impression) | changes
    del asked["top"]
    return recommender.score(**asked)


def predicted(run, out, **options):
    scores = pd.read_parquet(api.predict(run, out, **options))
    return scores.set_index(["impression_id", "news_id"])["score"]


def test_the_report_finds_the_planted_habits(ranked, tmp_path):
    outcome = bigfair("evaluate", ranked, "--json", "--out", tmp_path / "report")
    [run] = outcome.json()["runs"]
    assert set(run["signals"]) == {
        "popularity",
        "list",
        "visit",
        "context",
        "taste",
        "language model",
    }
    assert all(gain["interval"][0] > 0 for gain in run["signals"]["visit"].values())
    assert all(run["signals"][group]["overall"]["difference"] > 0 for group in ("context", "taste"))
    assert run["against_popularity"]["overall"]["interval"][0] > 0.05
    curve = [point["auc"] for point in run["what_if"]["curve"]]
    assert curve[-1] > curve[0]
    assert "What each group of signals adds" in (tmp_path / "report/report.html").read_text()


def test_no_score_changes_with_its_own_labels_anything_later_or_the_order_of_its_list(
    ranked, backbone, tmp_path
):
    views = newsroom.events()
    cut = views["time"][(views["time"].dt.day == 5) & views["page"].notna()].iloc[1_000]
    changed = views.assign(clicked=views["clicked"] ^ (views["time"] >= cut))
    twins = views[views["time"] > cut].assign(impression_id=lambda v: v["impression_id"] + "+")
    shuffled = pd.concat([changed, twins]).sample(frac=1, random_state=0)
    other = newsroom.build(tmp_path, shuffled, backbone)
    run = shutil.copytree(ranked, tmp_path / "run")
    before = predicted(run, tmp_path / "before.parquet")
    after = predicted(run, tmp_path / "after.parquet", dataset=other)
    times = views.set_index(["impression_id", "news_id"])["time"][before.index]
    gaps = (after[before.index] - before).abs()
    assert (times == cut).any() and gaps[times <= cut].max() < 1e-4
    assert gaps[times > cut].max() > 0.1


def test_a_replayed_day_gets_the_scores_that_score_gave(model, day):
    recommender, gaps = Recommender.load(model), []
    for impression in day:
        gaps.extend(np.abs(scores_for(recommender, impression) - impression["scores"]))
        recommender.observe(events_of(impression))
    # A signal on the edge between two half-precision numbers may fall the other way in a tree.
    assert np.quantile(gaps, 0.995) < 5e-3


@settings(max_examples=30)
@given(st.data())
def test_live_no_score_changes_with_later_events_or_the_order_of_its_list(
    model, day, informed, data
):
    number = data.draw(st.integers(0, 150))
    impression, order = day[number], data.draw(st.permutations(range(8)))
    only_earlier = Recommender.load(model)
    only_earlier.observe([event for each in day[:number] for event in events_of(each)])
    ours = scores_for(informed, impression, candidates=[impression["candidates"][n] for n in order])
    np.testing.assert_allclose(ours, scores_for(only_earlier, impression)[order], atol=1e-4)


def test_the_service_takes_pages_and_contexts_and_explains(model, day, tmp_path):
    with Service(model, "--state", tmp_path / "state.db") as service:
        served = list(replay(day[:60], [service.ready()]))
        asked = question_of(day[60]) | {"explain": True, "context": {"Device": "phone", "other": 1}}
        [best, *_] = service.call("POST", "/recommend", asked)["recommendations"]
        assert service.exchange("POST", "/recommend", asked | {"top": 101})[0] == 422
    gaps = np.abs(np.array(served) - [each["scores"] for each in day[:60]])
    assert np.quantile(gaps, 0.99) < 5e-3
    assert sum(best["explanation"]["groups"].values()) == pytest.approx(best["score"], abs=1e-4)


def test_a_story_that_the_reader_has_just_passed_over_falls_at_once_and_for_that_reason(model, day):
    recommender, asked = Recommender.load(model), question_of(day[0]) | {"explain": True}
    before = recommender.recommend(**asked)
    seen = {"news_id": before[0].news_id, "time": day[0]["time"] - timedelta(seconds=30)}
    recommender.observe([seen | {"clicked": False, "user_id": day[0]["user_id"]}])
    after = recommender.recommend(**asked)
    place = [each.news_id for each in after].index(before[0].news_id)
    was, now = before.explanations[0].groups, after.explanations[place].groups
    assert now["visit"] < was["visit"] - 0.5
    assert min(was, key=lambda group: now[group] - was[group]) == "visit"


@pytest.mark.parametrize("has_ranker", [True, False])
def test_the_groups_add_up_to_the_score_and_the_closest_click_is_named(model, has_ranker):
    recommender = Recommender.load(model if has_ranker else ROOT / "tests/stored/2/model")
    twin = recommender.list_news(["N2"])[0]
    recommender.add_news({"twin": twin.title}, {"twin": twin.category})
    best = recommender.recommend(["N1", "N2", "N3"], ["N4", "twin"], explain=True)
    for each, (groups, closest) in zip(best, best.explanations, strict=True):
        assert sum(groups.values()) == pytest.approx(each.score, abs=1e-4)
        assert closest == "N2" or each.news_id != "twin"
    assert recommender.recommend([], ["N4"], explain=True).explanations[0].closest_click is None


def test_the_command_takes_a_context_and_explains(model):
    command = ["recommend", model, "--history", "N100", "--candidates", "N120,N121", "--explain"]
    on = {
        device: bigfair(*command, "--context", f"device={device}", "--json").json()[
            "recommendations"
        ]
        for device in ("phone", "desktop")
    }
    of_sport = {
        d: next(each for each in best if each["news_id"] == "N120") for d, best in on.items()
    }
    phone, desktop = (each["explanation"]["groups"]["context"] for each in of_sport.values())
    assert phone > desktop
    assert "most like N100" in bigfair(*command).out
    assert "device=phone" in refused(*command, "--context", "phone")


@pytest.mark.parametrize(
    "lacking",
    [{"user_id": None}, {"context": None}, {"context": {"device": "watch"}}, {"page": "unknown"}],
)
def test_a_request_that_lacks_a_signal_is_still_ranked_well(informed, day, lacking):
    ranks = [
        (scores > scores[each["labels"].index(1)]).sum()
        for each in day[:200]
        for scores in [scores_for(informed, each, **lacking)]
    ]
    assert np.mean(ranks) < 2.5  # Chance gives 3.5.


def test_a_context_that_is_no_mapping_is_refused(model):
    with pytest.raises(InputError, match="the context is"):
        Recommender.load(model).score([], ["N120"], context="phone")


def test_a_sample_keeps_to_its_bound_and_draws_on_every_day(ranked, site):
    reader = ListReader(Dataset.open(site), Run.open(ranked).forests().vocabulary)
    sample = reader.sample("train", 1_000)
    assert 990 < 8 * sum(map(len, sample)) <= 1_000
    assert {time.day for table in sample for time in table["time"].to_pylist()} == {1, 2, 3}


@pytest.mark.slow
def test_a_refit_grows_its_trees_anew_and_keeps_its_sources_weights(ranked, site, tmp_path):
    flags = ["--init-from", ranked, "--refit", "--max-steps", 2]
    told = bigfair("train", site, "--out", tmp_path / "refit", *flags).err
    source, refit = Run.open(ranked), Run.open(tmp_path / "refit")
    assert "trees on 2,400 impressions" in told
    assert refit.forests().whole != source.forests().whole
    assert refit.forests().vocabulary.context == {"device": ["desktop", "phone"]}
    assert refit.blends(2).whole == source.blends(default_step(source)).whole


def test_a_finished_run_is_the_same_command_again(ranked, site, tiny):
    assert "ended already" in bigfair("train", site, "--out", ranked, *tiny, *newsroom.FLAGS).err


@pytest.mark.parametrize("version", [1, 2])
def test_on_a_log_too_small_for_trees_the_scores_are_those_without_a_ranker(tmp_path, version):
    """The first of these datasets has no signals at all."""
    stored = shutil.copytree(ROOT / f"tests/stored/{version}", tmp_path / "stored")
    train = ["train", stored / "dataset", "--init-from", stored / "runs/plm-nr", "--max-steps", 2]
    assert "own scores stand" in bigfair(*train, "--ranker", "--out", tmp_path / "with").err
    bigfair(*train, "--out", tmp_path / "without")
    scores = [predicted(tmp_path / n, tmp_path / f"{n}.parquet") for n in ("with", "without")]
    np.testing.assert_allclose(*scores, atol=1e-5)
    assert Recommender.load(api.export(tmp_path / "with", tmp_path / "model")).recommend()


def test_a_wrong_context_is_refused_before_any_work(site, tiny, tmp_path):
    train = ["train", site, "--out", tmp_path / "run", *tiny, "--context"]
    assert "(it has: device)" in refused(*train, "country", "--ranker")
    assert "Add --ranker" in refused(*train, "device")


def test_damaged_trees_are_named(ranked, model, tmp_path):
    for folder, file, command in (
        (ranked, "forests.json", "export"),
        (model, "ranker.json", "recommend"),
    ):
        copy = shutil.copytree(folder, tmp_path / folder.name)
        (copy / file).write_text((copy / file).read_text().replace("num_leaves=", "num_leaves=9"))
        assert file in refused(command, copy, *(["--out", tmp_path / "out"] * (folder == ranked)))


@pytest.mark.slow
def test_two_ranks_give_the_ranker_of_one(site, tiny, tmp_path):
    flags = [*tiny, *newsroom.FLAGS, "--dropout", 0]
    one, two = (
        [["train", site, "--out", tmp_path / n, *flags], ["score", tmp_path / n]] for n in "12"
    )
    for command in one:
        bigfair(*command)
    on_ranks(2, tmp_path, two)
    assert_same_run(tmp_path / "2", tmp_path / "1", 1e-3)
    assert Run.open(tmp_path / "1").forests() == Run.open(tmp_path / "2").forests()
    scores = [predicted(tmp_path / n, tmp_path / f"{n}.parquet", checkpoint=20) for n in "12"]
    np.testing.assert_allclose(*scores, atol=1e-2)

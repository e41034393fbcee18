"""Made-up logs of A/B tests, in the shapes that public tools write. Each was once misjudged."""

from datetime import date

import pandas as pd
import pyarrow as pa
import pytest

from bigfair import api
from bigfair.evaluate.experiment.tally import IN_SEVERAL_ARMS, NO_ARM
from bigfair.store.location import Location
from bigfair.store.service import EVENTS, ServiceLog
from support import BIN, ROOT, finish, start

TYPED = {"view_event": "view", "click_event": "click"}


def case(name, table="events"):
    return ROOT / "tests/cases" / name / f"{table}.csv.gz"


def frame(name, table="events"):
    return pd.read_csv(case(name, table), dtype=str, keep_default_na=False)


def judged(events, control="control", **options):
    try:
        return api.experiment(events, control, **options).to_dict()
    except api.GateError as error:
        return error.result.to_dict()


def sizes(found, of=("impressions", "clicks")):
    """The control's, and then the other arms'."""
    return [tuple(arm[name] for name in of) for arm in (found["control_arm"], *found["arms"])]


def test_tiles_that_are_logged_milliseconds_apart_are_one_impression():
    found = judged(case("split-impression"), "three")
    assert (sizes(found), found["decision"]) == ([(1_200, 800)] * 2, "wait")
    assert sizes(judged(case("split-impression"), "three", view_gap=0))[0] == (3_600, 800)


@pytest.mark.parametrize("form", ["two tables", "types", "views again"])
@pytest.mark.parametrize("ends", [False, True])
def test_a_click_that_names_its_impression_counts_however_late(form, ends):
    views, clicks = frame("late-click", "views"), frame("late-click", "clicks")
    if ends:  # as does the test, before the last clicks come
        views["time"], clicks["time"] = "2025-05-05T23:00:00Z", "2025-05-06T08:00:00Z"
    events, options = {
        "two tables": (views, {"clicks": clicks}),
        "types": (pd.concat([views.assign(event="view"), clicks.assign(event="click")]), TYPED),
        "views again": (pd.concat([views.assign(clicked=0), clicks.assign(clicked=1)]), {}),
    }[form]
    found = judged(events, "evening", until="2025-05-06" if ends else None, **options)
    assert (sizes(found), found["decision"]) == ([(600, 300)] * 2, "wait")


def test_late_clicks_that_name_no_impression_do_not_make_a_winner():
    views, clicks = frame("late-click", "views"), frame("late-click", "clicks")
    found = judged(views, "evening", clicks=clicks.drop(columns="impression_id"))
    assert (sizes(found), found["decision"]) == ([(600, 143), (600, 300)], "hold")
    assert "in evening are on articles that the reader was shown" in found["problems"][0]


def test_clicks_that_join_no_impression_do_not_hold_a_gain_that_they_cannot_explain():
    log = frame("stray-arm").query("arm != 'false'")
    elsewhere = log.query("clicked == '0' and arm != 'control'").assign(impression_id="search")
    clicks = pd.concat([log.query("clicked == '1'"), elsewhere]).drop(columns="clicked")
    assert judged(log.drop(columns="clicked"), clicks=clicks)["decision"] == "ship"


def test_a_click_that_has_lost_its_reader_is_counted():
    clicks = frame("late-click", "clicks")
    clicks.loc[:2, "user_id"] = ""
    found = judged(frame("late-click", "views"), "evening", clicks=clicks)
    assert found["noted"] == {"clicks with no reader on nothing that was shown, left out": 3}


@pytest.mark.parametrize("name", ["experiment_id", "experimentName", "Test ID"])
def test_two_tests_in_a_column_of_a_usual_name_are_not_pooled(name):
    found = judged(frame("unnamed-experiment").rename(columns={"experiment_id": name}))
    assert (sizes(found), found["decision"]) == ([(480, 240)] * 2, "wait")


@pytest.mark.parametrize("name", ["running_experiment", "EXPERIMENTS", "test", "exp", "flagKey"])
def test_another_column_that_may_name_the_test_is_asked_about(name):
    log = frame("unnamed-experiment").rename(columns={"experiment_id": name})
    with pytest.raises(api.InputError, match=f"--column experiment={name}"):
        judged(log)
    assert sizes(judged(log, column={"experiment": name})) == [(480, 240)] * 2
    assert sizes(judged(log, by=name))[0][0] == 960


def test_a_view_with_a_row_for_each_running_test_counts_in_each():
    found = judged(case("overlapping-experiments"), experiment="ranker")
    assert (sizes(found), found["decision"]) == ([(480, 120), (480, 240)], "ship")
    assert found["noted"] == {}
    other = judged(case("overlapping-experiments"), experiment="paywall")
    assert sum(users for [users] in sizes(other, ["users"])) == 240


@pytest.mark.parametrize("name", ["None", "null", "NA"])
def test_an_arm_is_text(name):
    found = judged(frame("arm-spelled-none").replace({"arm": {"None": name}}), "Popular")
    clicks = dict(sizes(found, ["arm", "clicks"]))
    assert (found["arm"], clicks[name], clicks["Personal"]) == (name, 300, 200)


def test_readers_outside_the_test_are_left_out_as_the_message_says():
    found = judged(case("stray-arm"))
    assert found["decision"] == "hold" and "--ignore-arm false" in found["problems"][0]
    found = judged(case("stray-arm"), ignore_arm="FALSE")
    assert (found["decision"], found["arms"][0]["overall"]["lift"]) == ("ship", pytest.approx(1))
    assert found["noted"] == {"impressions of --ignore-arm, left out": 100}
    unset = judged(frame("stray-arm").replace({"arm": {"false": "(not set)"}}))
    assert (unset["arms"], unset["noted"]) == (found["arms"], {NO_ARM: 100})


def test_later_views_keep_an_arm_that_is_named_once():
    assert sizes(judged(case("arm-on-exposure"), **TYPED)) == [(400, 100), (400, 200)]
    log = frame("arm-on-exposure")
    arms, log = log.groupby("user_id")["arm"].first(), log[log["event"] != "experiment_viewed"]
    on_first_view = log.assign(arm=log["user_id"].map(arms).mask(log["user_id"].duplicated()))
    assert sizes(judged(on_first_view, **TYPED)) == [(400, 100), (400, 200)]


def test_views_after_the_end_of_a_test_that_names_its_arms_on_each_are_left_out():
    log = frame("output-encoding")
    later = log.assign(arm="", time="2025-06-01T00:00:00Z", impression_id="later")
    assert judged(pd.concat([log, later]), "old")["arms"] == judged(log, "old")["arms"]


def test_a_few_readers_in_both_arms_are_counted_and_left_out():
    found = judged(case("few-in-both-arms"))
    assert sorted(sizes(found, ["users"])) == [(299,), (300,)]
    assert (found["decision"], found["noted"][IN_SEVERAL_ARMS]) == ("ship", 1)


@pytest.mark.parametrize("name", ["experiment", "experiment_id"])
def test_a_column_that_is_named_for_the_arm_is_not_also_the_experiment(name):
    log = frame("arm-column-called-experiment").rename(columns={"experiment": name})
    assert sizes(judged(log, column={"arm": name}), ["users", "clicks"]) == [(100, 100), (100, 200)]


def test_a_log_in_one_encoding_is_judged_on_a_terminal_with_another(tmp_path):
    log = frame("output-encoding").replace({"arm": {"new": "nýr 新"}})
    log.to_csv(tmp_path / "log", encoding="utf-16")
    command = [
        "experiment",
        "--events",
        tmp_path / "log",
        "--control",
        "old",
        "--encoding",
        "utf-16",
    ]
    process = start(BIN / "bigfair", *command, PYTHONIOENCODING="ascii")
    told = finish(process).out
    assert told.startswith("Wait") and r"n\u00fdr \u65b0" in told and r"\u2212" not in told


@pytest.mark.parametrize(
    ("odd", "is_rejected"),
    [
        ({"user_id": "1.23457E+11"}, True),
        ({"impression_id": "1.23457E+11"}, True),
        ({"news_id": "a\nb"}, True),
        ({"arm_share": 50.0}, True),
        ({"arm": "mine"}, True),
        ({"arm_share": 0.9}, False),
        ({"experiment": "made up"}, False),
        ({"news_id": "[1, 2]"}, False),
    ],
)
def test_one_odd_row_of_a_services_log_costs_at_most_that_row(tmp_path, odd, is_rejected):
    usual = {"news_id": "n", "clicked": True, "arm_share": 0.5, "experiment": "e", "time": 10**15}
    rows = [
        usual | {"user_id": f"u{n}", "impression_id": "i", "arm": ("control", "candidate")[n % 2]}
        for n in range(8)
    ]
    rows.append(rows[0] | {"user_id": "other", "time": 10**15 + 10**9} | odd)
    events = pa.Table.from_pylist(rows, EVENTS)
    ServiceLog(Location.of(tmp_path)).add_events("1-a", date(2001, 9, 9), events)
    found = judged(tmp_path / "events")
    assert (found["experiment"], found["problems"]) == ("e", [])
    assert sum(found["rejected"].values()) == is_rejected
    counts = 4 + (not is_rejected and "experiment" not in odd)
    assert sizes(found) == [(counts, counts), (4, 4)]

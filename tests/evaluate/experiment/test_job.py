"""`bigfair experiment`, from a log to its decision. All logs here are simulated or written out."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair import api
from bigfair.evaluate.experiment import job
from bigfair.store.location import Location
from bigfair.store.production import changing_production
from bigfair.store.service import EVENTS
from experiment_readers import START, event_log, simulate
from support import bigfair, files_below, refused

HOUR = 3_600


def log_of(**truth):
    return event_log(simulate(1, **{"readers": 3_000} | truth)).to_pandas()


def judged(events, control="old", **options):
    try:
        return api.experiment(events, control, **options).to_dict()
    except api.GateError as error:
        return error.result.to_dict()


def saved(path, frame):
    frame.to_parquet(path)
    return path


def written(path, header, *rows):
    """Times are given in hours."""
    place = header.split(",").index("time")
    cells = [row.split(",") for row in rows]
    for row in cells:
        row[place] = str(int(START + float(row[place]) * HOUR))
    path.write_text("\n".join([header, *map(",".join, cells)]) + "\n")
    return path


def totals(group):
    return group["users"], group["impressions"], group["clicks"]


@pytest.fixture(scope="module")
def better():
    return log_of(lift=0.5)


@pytest.fixture(scope="module")
def harms_cold():
    return log_of(readers=10_000, lift=0.5, cold_lift=-0.5)


def test_an_arm_with_twice_the_clicks_ships_with_the_figures_of_a_plain_count(tmp_path):
    log = log_of(readers=2_000, lift=1.0)
    file = saved(tmp_path / "log", log)
    found = bigfair("experiment", "--events", file, "--control", "OLD", "--json").json()
    assert (found["decision"], found["control"], found["problems"]) == ("ship", "old", [])
    [arm] = found["arms"]
    at_entry = log.sort_values("time").groupby("user_id")["history_length"].transform("first")
    at_entry = at_entry.sort_index()
    assert ((at_entry <= 5) & (log["history_length"] > 5)).any()  # Some warm up meanwhile.
    for name, rows in {
        "overall": log,
        "cold": log[at_entry <= 5],
        "heavy": log[at_entry > 5],
    }.items():
        each = rows.groupby("arm").agg(
            {"user_id": "nunique", "impression_id": "nunique", "clicked": "sum"}
        )
        assert totals(arm[name]) == tuple(each.loc["new"])
        for change, unit in ((arm[name], "impression_id"), (arm[name]["per_user"], "user_id")):
            rates = each["clicked"] / each[unit]
            assert change["lift"] == pytest.approx(rates["new"] / rates["old"] - 1)
    low, high = arm["overall"]["interval"]
    assert 0 < low < 1 < high and arm["overall"]["outcome"] == "better"


def test_a_gain_that_harms_cold_readers_is_held(harms_cold, tmp_path):
    file = saved(tmp_path / "log", harms_cold)
    found = bigfair("experiment", "--events", file, "--control", "old", "--json", status=3).json()
    [arm] = found["arms"]
    assert (arm["overall"]["outcome"], arm["cold"]["outcome"]) == ("better", "worse")
    assert found["decision"] == "hold" and "cold readers make" in found["reason"]


@pytest.mark.parametrize(("readers", "decision"), [(1_500, "wait"), (6_000, "ship")])
def test_a_gain_waits_for_enough_cold_readers_unless_the_site_has_hardly_any(readers, decision):
    log = log_of(readers=readers, lift=0.8)
    is_cold = log["user_id"].isin(log["user_id"].unique()[:40])
    found = judged(log.assign(history_length=is_cold.map({True: 0, False: 20})))
    assert (found["arms"][0]["overall"]["outcome"], found["decision"]) == ("better", decision)


def test_a_column_that_varies_within_an_impression_is_not_cut_to_one_value(tmp_path):
    rows = [
        "u1,i1,a,1,0,old,arts",
        "u1,i1,b,0,0,old,news",
        "u2,i2,a,1,0,new,",
        "u2,i2,b,0,0,new,news",
    ]
    header = "user_id,impression_id,news_id,clicked,time,arm,section"
    found = judged(written(tmp_path / "log.csv", header, *rows), by="section")
    assert [count for what, count in found["noted"].items() if "several values" in what] == [1]


def test_since_leaves_an_earlier_share_behind(better):
    first_day = pd.Timestamp(START, unit="s")
    earlier = pd.Timedelta(days=3) if better["time"].dtype.kind == "M" else 72 * HOUR
    log = better.assign(arm_share=0.5)
    early = log[:50].assign(arm_share=0.1, time=log["time"].min() - earlier, impression_id=-1)
    whole = pd.concat([early, log])
    assert "changed during" in judged(whole)["problems"][0]
    assert judged(whole, since=str(first_day.date()))["problems"] == []


def test_a_gain_waits_while_a_large_harm_to_cold_readers_is_not_ruled_out():
    found = judged(log_of(readers=2_000, lift=0.8, cold_lift=-0.15))
    [arm] = found["arms"]
    assert (arm["overall"]["outcome"], arm["cold"]["outcome"]) == ("better", "unknown")
    assert found["decision"] == "wait" and "not ruled out" in found["reason"]


def test_an_arm_that_wins_on_each_impression_and_drives_readers_away_is_held():
    found = judged(log_of(lift=0.6, visits=0.1))
    overall = found["arms"][0]["overall"]
    assert (overall["outcome"], overall["per_user"]["outcome"]) == ("better", "worse")
    assert (found["decision"], found["problems"]) == ("hold", [])


@pytest.mark.parametrize(("days", "decision"), [(1, "wait"), (6, "wait"), (7, "ship")])
def test_a_gain_waits_for_readers_to_come_back_unless_a_week_shows_that_they_do_not(days, decision):
    log = log_of(readers=1_000, days=days, lift=1.0, activity=3 / days)
    found = judged(log.assign(user_id=log["user_id"] + (log["time"] // (24 * HOUR)).astype(str)))
    assert (found["arms"][0]["overall"]["outcome"], found["decision"]) == ("better", decision)
    assert ("later days" in found["reason"]) == (decision == "wait")


def test_equal_arms_wait_and_say_for_how_long_or_that_there_is_nothing_to_find():
    log = log_of()
    found = judged(log)
    assert found["decision"] == "wait" and found["wait"]["worthwhile"]
    assert f"{found['wait']['days']:,} more days" in found["next_step"]
    # Readers who all click alike leave no room for a gain.
    alike = judged(log.assign(clicked=log.index % 3 == 0))
    assert alike["decision"] == "wait" and "no gain worth finding" in alike["next_step"]


def test_nothing_ships_on_an_uneven_split_unless_it_was_planned():
    log = log_of(lift=0.8, share=0.4)
    found = judged(log)
    assert found["decision"] == "hold" and "uneven" in found["problems"][0]
    assert judged(log, share={"NEW": 0.4})["decision"] == "ship"
    planned = log.assign(arm_share=log["arm"].map({"new": 0.4, "old": 0.6}))
    assert judged(planned)["decision"] == "ship"
    assert judged(planned, share="new=0.5")["decision"] == "hold"
    planned.loc[planned["time"] > START + 100 * HOUR, "arm_share"] = 0.5
    assert "changed during the experiment" in judged(planned)["problems"][0]


def test_nothing_ships_with_readers_in_both_arms(better):
    log = better.copy()
    last = log[log["arm"] == "old"].groupby("user_id")["impression_id"].agg(["min", "max"])
    log.loc[log["impression_id"].isin(last[last["min"] < last["max"]]["max"][:70]), "arm"] = "new"
    found = judged(log)
    assert found["decision"] == "hold"
    assert found["problems"][0].startswith("70 of") and "both arms" in found["problems"][0]


def test_one_robot_decides_nothing_and_is_pointed_out():
    log = log_of(readers=1_000)
    robot = pd.concat([log] * 3, ignore_index=True).assign(
        user_id="robot", arm="new", clicked=False
    )
    log = pd.concat([log, robot.assign(impression_id=robot.index // 3)], ignore_index=True)
    found = judged(log)
    assert found["arms"][0]["overall"]["lift"] < -0.8 and found["decision"] == "wait"
    assert "--anonymous" in found["notes"][0]
    assert abs(judged(log, anonymous="robot")["arms"][0]["overall"]["lift"]) < 0.3


def test_no_clicks_and_few_readers_give_an_answer(better):
    broken = judged(better.assign(clicked=better["clicked"] & (better["arm"] == "old")))
    assert broken["decision"] == "hold" and broken["arms"][0]["overall"]["interval"][0] == -1
    silent = judged(better.assign(clicked=False))
    assert silent["decision"] == "wait" and "no clicks" in silent["reason"]
    thin = judged(log_of(readers=30, lift=1.0))
    assert thin["decision"] == "wait" and "too few readers" in thin["reason"]
    assert thin["arms"][0]["overall"]["interval"] is None and thin["wait"]["users"] > 0


@pytest.mark.slow
def test_the_best_of_a_hundred_arms_is_found_and_no_other():
    log = log_of(readers=20_000, days=7, activity=0.5)  # A week rules out harm.
    number = log["user_id"].str.removeprefix("reader-").astype(int) % 100
    best = (number == 7) & (log.index % 3 == 1) & (log["impression_id"] % 2 == 0)
    found = judged(log.assign(arm=number, clicked=log["clicked"] | best), control="0")
    assert (found["decision"], found["arm"], len(found["arms"])) == ("ship", "7", 99)
    assert [arm["arm"] for arm in found["arms"] if arm["overall"]["outcome"] != "unknown"] == ["7"]


@pytest.mark.slow
def test_one_harmed_value_among_many_is_named_and_no_reader_is():
    log = log_of(readers=12_000, days=2, activity=1, lift=0.5)
    number = log["user_id"].str.removeprefix("reader-").astype(int)
    log["country"] = "c" + (number % 60).astype(str)
    log["clicked"] &= (log["country"] != "c59") | (log["arm"] == "old") | (log.index % 45 == 0)
    found = judged(log, by=["country", "user_id", "day"])
    [arm] = found["arms"]
    outcomes = {value["value"]: value["outcome"] for value in arm["segments"]["country"]}
    assert len(outcomes) == 60 and [c for c in outcomes if outcomes[c] == "worse"] == ["c59"]
    assert found["decision"] == "ship" and "country is c59" in arm["warnings"][0]
    assert "reader-" not in json.dumps(found)
    assert [value["value"] for value in arm["segments"]["day"]] == ["2024-03-01", "2024-03-02"]


def test_rows_are_joined_into_impressions_as_the_etl_joins_them(tmp_path):
    events = written(
        tmp_path / "events.csv",
        "uid,impression_id,news_id,time,type,arm,history_length,device",
        "a,1,n1,0,view,New,5,phone",
        "a,1,n1,0,view,New,5,phone",  # delivered twice
        "a,1,n2,0.1,view,ｎｅｗ,5,phone",
        "a,1,n1,0.2,click,,,",
        "a,1,n1,0.3,click,,,",  # the same article again
        "a,,n2,0.4,click,,,",  # It finds its view.
        "a,1,n9,0.5,click,,,",  # never shown
        "a,1,n3,9,view,new,7,tv",  # After a pause the id begins another.
        "a,,n3,16,click,,,",  # too late
        "a,2,n4,20,view,,7,tv",
        "a,2,n4,20,click,,7,tv",
        "a,2,n4,20,scroll,,7,tv",
        "b,3,n1,1,view,old,6,tv",
        "b,4,n1,2,view,old,many,tv",
        ",5,n1,1,view,old,0,tv",
        "-1,6,n1,1,view,old,0,tv",
    )
    options = {"column": {"user_id": "uid", "event": "type"}, "anonymous": "-1", "by": "device"}
    options |= {"view_event": "VIEW", "click_event": "click"}
    with pytest.raises(api.InputError, match=r"(?s)1 of 16 rows.*events.csv, line 15"):
        judged(events, **options)
    found = judged(events, max_rejected=0.1, **options)
    [arm] = found["arms"]
    assert (totals(arm), totals(arm["cold"])) == ((1, 2, 2), (1, 2, 2))
    assert totals(found["control_arm"]) == (1, 1, 0) and arm["heavy"]["control_users"] == 1
    assert found["rejected"] == {"a history_length that is no count": 1}
    assert found["noted"] == {
        "clicks on nothing that was shown, which count as history only": 2,
        "events of another type (scroll), left out": 1,
        "exact duplicates, counted once": 1,
        "impressions of logged-out readers, left out": 2,
        "impressions with no arm, left out": 1,
    }


def test_a_log_of_clicks_and_a_shuffled_log_with_no_ids_give_the_same(better, tmp_path):
    expected = judged(better, by="device")["arms"]
    clicks = better[better["clicked"]][["user_id", "news_id", "time"]]
    views = better.drop(columns=["clicked", "impression_id"]).sample(frac=1, random_state=0)
    assert judged(views, clicks=clicks, by="device", view_gap=0)["arms"] == expected


def test_without_history_length_clicks_before_entry_are_counted_or_it_says_it_cannot(tmp_path):
    def clicks(user, count):
        return [f"{user},n{n},{n},1," for n in range(count)]

    header = "user_id,news_id,time,clicked,arm"
    during = [f"a,n{n},{100 + n},1,new" for n in range(9)] + ["b,n1,100,0,new", "c,n1,100,0,old"]
    found = judged(written(tmp_path / "long", header, *clicks("a", 5), *clicks("b", 6), *during))
    assert [totals(found["arms"][0][name]) for name in ("cold", "heavy")] == [(1, 9, 9), (1, 1, 0)]
    assert "reaches 4 days back" in found["notes"][0]
    found = judged(written(tmp_path / "short", header, *during))
    assert [found["arms"][0][name]["users"] for name in ("overall", "cold", "heavy")] == [2, 0, 0]
    assert "cold cannot be told from heavy" in found["notes"][0]
    later = judged(tmp_path / "long", since="2024-03-05", until="2024-03-06")["arms"][0]
    assert totals(later) == (2, 10, 9)


def test_the_services_log_is_judged_by_its_latest_experiment_and_gives_the_command(tmp_path):
    production = Location.of(tmp_path / "in production")
    with changing_production(production) as record:
        record.promote(Location.of(tmp_path / "old"))
        running = record.begin_experiment(Location.of(tmp_path / "new"), 0.25, {})

    def write(day, log, columns=EVENTS.names):
        log = log.assign(time=log["time"].astype("datetime64[s]"), page=None, position=1, model="m")
        views = log.assign(clicked=False, click_alone=False, shuffled=False)
        table = pa.concat_tables(
            pa.Table.from_pandas(rows[EVENTS.names], preserve_index=False).cast(EVENTS)
            for rows in (views, views[log["clicked"]].assign(clicked=True, click_alone=True))
        )
        (folder := tmp_path / "events" / f"day={day}").mkdir(parents=True)
        pq.write_table(table.select(columns), folder / "1-a.parquet")

    log = event_log(simulate(1, 3_000, lift=0.8, share=0.25), ("control", "candidate")).to_pandas()
    log["arm_share"] = log["arm"].map({"control": 0.75, "candidate": 0.25})
    write("2024-03-01", log.assign(experiment=running.id))
    earlier = log.assign(time=log["time"] - 10**7, experiment="z", clicked=False)
    write("2023-11-01", earlier)
    old = [name for name in EVENTS.names if name not in ("arm_share", "experiment", "shuffled")]
    write("2023-07-01", earlier.assign(time=log["time"] - 2 * 10**7, arm=None), old)

    found = judged(tmp_path / "events", "control", production=production.path)
    candidate = log[log["arm"] == "candidate"]
    assert found["arms"][0]["clicks"] == candidate["clicked"].sum()
    assert (found["decision"], found["experiment"]) == ("ship", running.id)
    assert found["command"] == f"bigfair promote {tmp_path / 'new'} --to '{production}'"
    assert "2 experiments" in found["notes"][0]
    assert judged(tmp_path / "events", "control", experiment="z")["arms"][0]["clicks"] == 0
    with changing_production(production) as record:
        record.go_back()
    assert judged(tmp_path / "events", "control", production=production.path)["command"] is None


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda log: log, ["--control", "olde"], "The arms are: new, old"),
        (lambda log: log.assign(arm="old"), [], "nothing to compare"),
        (lambda log: log.assign(arm=None), [], "no impression with an arm"),
        (lambda log: log.assign(user_id=None), [], "logged-out"),
        (lambda log: log.rename(columns={"arm": "variant"}), [], "--column arm=NAME"),
        (lambda log: log.drop(columns="clicked"), [], "does not tell clicks from views"),
        (lambda log: log.assign(arm=log.index), [], "limit of 1,000"),
        (lambda log: log.assign(arm_share=50), [], "as a fraction"),
        (lambda log: log.assign(arm_share="half"), [], "as a fraction"),
        (lambda log: log.assign(time="03/04/2024"), [], "--time-format"),
        (lambda log: log[:0], [], "no rows"),
        (lambda log: log, ["--by", "devise"], "Did you mean device?"),
        (lambda log: log, ["--column", "arm=group"], "has a column group"),
        (lambda log: log, ["--column", "event=device"], "desktop, phone, tablet"),
        (lambda log: log, ["--share", "new=10"], "between 0 and 1"),
        (lambda log: log, ["--share", "newer=0.1"], "The arms are"),
        (lambda log: log, ["--share", "new=0.7", "--share", "old=0.7"], "add up to 1.4"),
        (lambda log: log, ["--experiment", "x"], "no such id"),
    ],
)
def test_a_log_or_option_that_cannot_be_judged_is_refused(change, flags, message, better, tmp_path):
    file = saved(tmp_path / "log", change(better[:1_500]))
    command = ["experiment", "--events", file, "--control", "old", "--out", tmp_path / "out"]
    assert message in refused(*command, *flags)
    assert not (tmp_path / "out").exists()


def test_spark_gives_the_figures_of_this_process(better, tmp_path, monkeypatch):
    log = better.drop(columns="history_length").sample(frac=1, random_state=0)
    log.loc[log["time"] < START + 100 * HOUR, "arm"] = None
    log.loc[log.index % 50 == 0, ["user_id", "impression_id"]] = None
    log.loc[log.index % 999 == 0, ["arm", "device"]] = "NEW", "tv"
    (tmp_path / "events").mkdir()
    for part in range(3):
        saved(tmp_path / "events" / str(part), log[part::3])
    clicks = saved(tmp_path / "clicks", log[::7][["user_id", "news_id", "time"]])
    options = {"clicks": clicks, "by": ["device", "day"]}
    expected = judged(tmp_path / "events", **options)
    assert expected["problems"] and expected["arms"][0]["heavy"]["users"]
    assert judged(tmp_path / "events", master="local[2]", **options) == expected
    monkeypatch.setattr(job, "ROWS_AT_ONCE", 5_000)
    assert judged(tmp_path / "events", **options) == expected


def test_the_reports_files_hold_the_figures_and_forgetting_leaves_them(better, tmp_path):
    log = better.assign(arm=better["arm"].replace("new", "=1+1"))
    result = api.experiment(log, "old", by="device", out=tmp_path / "report")
    assert repr(result).startswith("Ship =1+1\nWhy: ") and "<table>" in result._repr_html_()
    files = files_below(tmp_path / "report")
    assert json.loads(files["metrics.json"]) == result.to_dict()
    cold = list(csv.DictReader(files["arms.csv"].decode().splitlines()))[1]
    assert (cold["arm"], cold["group"]) == ("'=1+1", "cold")
    assert [float(cold["low"]), float(cold["high"])] == result.to_dict()["arms"][0]["cold"][
        "interval"
    ]
    assert not any(b"reader-" in content for content in files.values())
    (users := tmp_path / "users.csv").write_text("user_id\nreader-1\n")
    bigfair("forget", tmp_path / "report", "--users", users)
    assert files_below(tmp_path / "report") == files

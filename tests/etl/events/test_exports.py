"""Made-up logs in the shapes that public tools export. Each was once misread. None needs Spark."""

import shutil
from datetime import date
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from bigfair.core.errors import InputError
from bigfair.events.articles import LISTED_CATEGORIES
from bigfair.store.location import Location
from bigfair.store.service import EDITED, EVENTS, NEWS, ServiceLog
from event_tasks import assembled
from support import ROOT

TYPED = {"view_event": "view", "click_event": "click"}
PLACES = "time=3 user_id=5 event=7 news_id=8 impression_id=9"


@pytest.fixture
def case(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(
        shutil.copytree(ROOT / "tests/cases" / name, tmp_path / name)
    )


def whole(found):
    """As the cases were made: 48 impressions of 4 views and a click, by 12 users."""
    rows = found.impressions
    assert [(len(row["candidates"]), sum(row["labels"])) for row in rows] == [(4, 1)] * 48
    first = next(row for row in rows if row["user_id"] == "u0")
    assert (first["candidates"], first["labels"]) == (["a0", "a8", "a27", "a25"], [0, 0, 1, 0])
    assert len(found.users) == 12 and None not in found.users
    return found


@pytest.mark.parametrize(
    ("name", "events", "column", "options"),
    [
        ("two-user-columns", "events.jsonl", "user_id=userId user_id=anonymousId", {}),
        ("staggered-views", "events.csv", "", TYPED),
        ("shown-list", "rankings.jsonl", "news_id=items.id", {"clicks": "clicks.csv"}),
        ("shown-list", "rankings.jsonl", "shown=items.id", {"clicks": "clicks.csv"}),
        (
            "json-text-column",
            "events.csv",
            "news_id=properties.article impression_id=properties.list",
            TYPED,
        ),
        ("headerless-table", "part-0.tsv", PLACES, TYPED),
        ("wrapped-tables", "events.csv.zip", "", {}),
        ("wrapped-tables", "array.json", "", {}),
    ],
)
def test_an_export_gives_every_impression_view_and_click(case, name, events, column, options):
    case(name)
    whole(assembled(events, column=column, **options))


def test_hive_partitions_are_columns(case):
    case("hive-partitions")
    assert assembled("hive").clicks == 360


def test_an_id_that_pandas_saved_as_a_float_is_the_same_user(case):
    case("float-user-ids")
    assert len(assembled("floats").users - {None}) == 30


def test_a_typed_label_is_asked_about(case):
    case("recbole-label")
    roles = "news_id=item_id time=timestamp"
    with pytest.raises(InputError, match=r"--column clicked=label\."):
        assembled("mind.inter", "mind.item", roles)
    assert assembled("mind.inter", "mind.item", f"{roles} clicked=label").clicks == 120


def test_event_types_are_asked_about(case):
    case("event-type-column")
    tables, roles = ("interactions.csv", "items.csv"), "news_id=ITEM_ID time=TIMESTAMP"
    with pytest.raises(InputError, match="--column event=EVENT_TYPE"):
        assembled(*tables, roles)
    with pytest.raises(InputError, match="click, impression"):
        assembled(*tables, roles := f"{roles} event=EVENT_TYPE")
    found = assembled(*tables, roles, view_event="impression", click_event="click")
    assert (len(found.impressions), found.clicks) == (60, 60)


def test_a_nested_field_plays_a_role(case):
    case("nested-column")
    roles = "user_id=user_pseudo_id time=event_timestamp news_id=page.article_id news_id=ITEM_ID"
    assert assembled("events.json", "items.csv", roles).clicks == 120


def test_json_lines_need_no_ending_and_events_no_article(case):
    case("jsonl-without-ending")
    found = assembled("one_week", "one_week", "user_id=userId news_id=id category=category1")
    assert found.noted["events about no article, left out"] == 366
    assert (found.clicks, found.rejected) == (600 - 366, [])


@pytest.mark.parametrize(
    ("value", "column", "is_noted"),
    [("/home", "", True), (None, "", True), (None, "news_id=page", False)],
)
def test_a_column_called_page_is_no_page_if_it_is_a_url_or_the_click_itself(
    case, capsys, value, column, is_noted
):
    case("reread-leak")
    reads = pd.read_csv("reads.csv")
    reads.assign(page=value or reads["news_id"]).to_csv("reads.csv", index=False)
    assert {row["page"] for row in assembled("reads.csv", column=column).impressions} == {None}
    assert ("column page is ignored" in capsys.readouterr().err) == is_noted


def test_a_column_of_shown_lists_is_pointed_out_and_gives_positions(case, capsys):
    case("shown-list")
    assembled("interactions.csv", column=(roles := "news_id=ITEM_ID time=TIMESTAMP"))
    assert "add --column shown=IMPRESSION" in capsys.readouterr().err
    found = whole(assembled("interactions.csv", column=f"{roles} shown=IMPRESSION"))
    assert {tuple(row["positions"]) for row in found.impressions} == {(1, 2, 3, 4)}


@pytest.mark.parametrize("fits", [True, False])
def test_a_column_called_shown_is_read_only_if_it_fits(case, capsys, fits):
    case("shown-list")
    log = pd.read_csv("interactions.csv").set_axis(["user_id", "news_id", "time", "shown"], axis=1)
    (log if fits else log.assign(shown="2024-03-04 09:25")).to_csv("log.csv", index=False)
    assert assembled("log.csv").logs.clicks_only != fits
    assert ("column shown is ignored" in capsys.readouterr().err) != fits


def test_a_list_of_categories_gives_its_first(case):
    case("category-list")
    found, news = (
        whole(assembled("events.csv", "news.jsonl")),
        pd.read_json("news.jsonl", lines=True),
    )
    stored = found.news.to_pandas().set_index("news_id")["category"]
    assert list(stored[news["news_id"]]) == [names[0] for names in news["category"]]
    assert found.noted[LISTED_CATEGORIES] == len(news)


def test_utf16_is_read_when_it_is_named(case):
    case("wrapped-tables")
    for encoding, cause in (
        ("utf-8", "--encoding NAME"),
        ("rot13", "should name a text encoding"),
        ("utf-16", "news.csv is not UTF-16"),
    ):
        with pytest.raises(InputError, match=cause):
            assembled("utf16.csv", encoding=encoding)
    Path("news.csv").write_text(Path("news.csv").read_text(), "utf-16")
    whole(assembled("utf16.csv", encoding="utf-16"))


@pytest.mark.parametrize(
    ("name", "events", "options", "expected"),
    [
        ("split-impression", "events.csv.gz", {}, (2_400, 1_600)),
        ("late-click", "views.csv.gz", {"clicks": "clicks.csv.gz"}, (1_200, 600)),
    ],
)
def test_the_log_of_an_experiment_is_joined_as_it_is_judged(case, name, events, options, expected):
    case(name)
    Path("news.csv").write_text("news_id,title\nn1,A\n")
    found = assembled(events, **options)
    assert (len(found.impressions), found.clicks) == expected


def test_the_etl_takes_the_articles_that_an_export_takes(case):
    case("unpublished-rows")
    Path("log.csv").write_text("user_id,news_id,time\nu,1,2025-05-05\nu,4,2025-05-05\n")
    news = assembled("log.csv", "wp_posts.csv", "news_id=ID title=post_title").news
    assert news["title"].to_pylist() == ["Storm closes schools", "Council approves budget", None]


def test_malformed_rows_and_oversized_impressions_are_kept_with_their_reasons(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("news.csv").write_text("news_id,title\nN1,A\n")
    Path("log.csv").write_text(
        "user_id,impression_id,time,news_id,clicked\n"
        'U1,I1,soon,N1,1\nU1,I1,2024-03-01,"N1\nN2",1\nU1,I1,2024-03-01,N1,maybe\nU1,I1\n'
        "1.23457E+11,I1,2024-03-01,N1,1\n"
        + "".join(f"bot,huge,2024-03-01,X{number},0\n" for number in range(5_001))
    )
    found = assembled("log.csv")
    causes = [
        "a time that",
        "line break",
        "a clicked that",
        "not 5 columns",
        "rounded",
        "5,000 cand",
    ]
    assert all(cause in row["reason"] for cause, row in zip(causes, found.rejected, strict=True))
    assert [row["line"] for row in found.rejected] == [2, 3, 5, 6, 7, None]
    assert (found.rejected[0]["content"], found.impressions) == ("U1\tI1\tsoon\tN1\t1", [])


def test_a_services_log_is_read_by_its_schema_and_a_bad_row_costs_only_itself(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    view = {"time": 10**15, "user_id": "u", "news_id": "[a, b]", "clicked": True, "page": "gone"}
    events = pa.Table.from_pylist([view, *[view | {"user_id": "1.23457E+11"}] * 200], EVENTS)
    log = ServiceLog(Location.of("log"))
    log.add_events("1-a", date(2001, 9, 9), events.append_column("shown", [["a|b"] * 201]))
    log.add_news(pa.Table.from_pylist([{"news_id": id, "title": "T"} for id in "ab"], NEWS))
    found = assembled("log/events", "log/news")
    assert [(row["candidates"], row["page"]) for row in found.impressions] == [(["[a, b]"], "gone")]
    assert (len(found.rejected), found.logs.most_rejected(0.01)) == (200, 1)


def test_editors_changes_in_a_services_log_hold_over_the_publishers_own_table(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    log, view = ServiceLog(Location.of("log")), {"time": 10**15, "user_id": "u", "clicked": True}
    log.add_events("1-a", date(2001, 9, 9), pa.Table.from_pylist([view | {"news_id": "a"}], EVENTS))
    rows = [
        {"news_id": "untouched", "title": "As an old model had it"},
        {"news_id": "corrected", "title": "Typo", "withheld": "blocked", EDITED: 1},
        {"news_id": "corrected", "title": "Corrected", EDITED: 2},
        {"news_id": "blocked", "withheld": "blocked", EDITED: 3},
        {"news_id": "trashed", "title": "Corrected", EDITED: 4},
        {"news_id": "added", "title": "Added", EDITED: 5},
    ]
    log.add_news(pa.Table.from_pylist(rows, NEWS))
    states = {"untouched": "live", "corrected": "live", "blocked": "live", "trashed": "trash"}
    Path("news.csv").write_text(
        "news_id,title,published,status\n"
        + "".join(f"{news_id},Own,2001-09-01,{state}\n" for news_id, state in states.items())
    )
    for events in ("log/events", "log/events/day=2001-*"):
        news = assembled(events).news.to_pylist()
        assert {n["news_id"]: (n["title"], bool(n["published"]), n["withheld"]) for n in news} == {
            "a": (None, False, None),
            "untouched": ("Own", True, None),
            "corrected": ("Corrected", True, None),
            "blocked": ("Own", True, "blocked"),
            "added": ("Added", False, None),
        }


def test_tags_and_data_that_an_editor_cleared_stay_so_and_untold_ones_are_the_publishers(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    log, view = ServiceLog(Location.of("log")), {"time": 10**15, "user_id": "u", "clicked": True}
    log.add_events("1-a", date(2001, 9, 9), pa.Table.from_pylist([view | {"news_id": "a"}], EVENTS))
    rows = [
        {"news_id": "a", "title": "T", "tags": ["free"], EDITED: 1},
        {"news_id": "a", "title": "T", "tags": [], EDITED: 2},
        {"news_id": "a", "withheld": "blocked", EDITED: 3},
        {"news_id": "b", "title": "T", "data": "{}", EDITED: 4},
        {"news_id": "c", "title": "T", EDITED: 5},
    ]
    log.add_news(pa.Table.from_pylist(rows, NEWS))
    own = {"news_id": list("abc"), "title": "Own", "tags": "premium", "data": '{"n":1}'}
    pd.DataFrame(own).to_csv("news.csv", index=False)
    assert assembled("log/events").news.select(["tags", "data"]).to_pydict() == {
        "tags": [None, ["premium"], ["premium"]],
        "data": ['{"n":1}', None, '{"n":1}'],
    }

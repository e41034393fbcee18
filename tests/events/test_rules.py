"""Rows that list what was shown."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.events.log import read_log_rows
from bigfair.events.rules import EventRules, EventTypes
from bigfair.inputs.files import list_files
from bigfair.inputs.roles import Roles

VIEWS = [("7", "1", False), ("8", "2", False), ("9", "3", False)]
CLICK = ("8", None, True)


@pytest.fixture(params=["parquet", "json"])
def read(request, tmp_path):
    def articles(row, given=None, views=(), clicks=()):
        """Each one's id, position and label, or why the row is malformed."""
        row, file = {"user_id": "U", "time": "2024-03-01"} | row, tmp_path / "log"
        if request.param == "json":
            file.write_text(json.dumps(row))
        else:
            pq.write_table(pa.Table.from_pylist([row]), file)
        roles = Roles(["user_id", "time"], ["news_id", "shown", "clicked", "event"], given or {})
        [rows] = read_log_rows(list_files(file)[0], roles)
        labelled, types = "clicked" in rows, EventTypes(views, clicks)
        rules = EventRules(
            types, None, [], labelled, "shown" in rows, not (labelled or views), False
        )
        checked = rules.check(rows)
        columns = checked.news, checked.rows["position"], checked.clicked
        found = zip(*(each.filter(checked.sound).to_pylist() for each in columns), strict=True)
        return checked.rows.reasons[0].as_py() or list(found)

    return articles


@pytest.mark.parametrize(
    "shown",
    [
        [7, 8, 9],
        '["7","8","9"]',
        "['7' '8' '9']",
        "[7, 8, 9]",
        "{7,8,9}",
        "7|8|9",
        "7 8 9",
        "7; 8; 9",
    ],
)
def test_a_list_in_any_spelling_is_a_view_for_each_and_the_rows_own_article_a_click(read, shown):
    assert read({"shown": shown, "news_id": 8}) == [*VIEWS, CLICK]
    assert read({"shown": shown, "news_id": [8]}) == [*VIEWS, CLICK]
    assert read({"shown": shown, "news_id": None}) == VIEWS


@pytest.mark.parametrize("spell", [list, json.dumps])
def test_a_dotted_path_leads_into_a_list_of_records(read, spell):
    items = spell([{"id": number, "hit": number == 8} for number in (7, 8, 9)])
    assert read({"items": items}, {"shown": ["items.id"]}) == VIEWS
    labelled = read({"items": items}, {"news_id": ["items.id"], "clicked": ["items.hit"]})
    assert labelled == [VIEWS[0], ("8", "2", True), VIEWS[2]]
    assert "name their field" in read({"shown": items})


@pytest.mark.parametrize("views", [[], ["view"]])
def test_the_list_of_a_click_is_views_and_that_of_another_event_is_nothing(read, views):
    row = {"shown": "7|8|9", "news_id": 8}
    assert read(row | {"event": "tap"}, views=views, clicks=["tap"]) == [*VIEWS, CLICK]
    assert read(row | {"event": "like"}, views=views, clicks=["tap"]) == []


@pytest.mark.parametrize("label", [{}, {"clicked": 1}, {"clicked": [8]}])
def test_a_list_whose_clicks_are_unclear_is_malformed(read, label):
    assert "which were clicked" in read({"news_id": [7, 8, 9]} | label)


def test_a_list_past_the_limit_is_malformed(read):
    assert "limit of 5,000" in read({"shown": list(range(5_001))})

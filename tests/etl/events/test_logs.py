"""What the rows of a publisher's tables become, before Spark has any part in it."""

import json
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.core.errors import InputError
from event_tasks import opened

TIME = "2024-03-05T10:00:00Z"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("news").write_text("news_id,title\na,A\nb,B\nc,C\n")


def read(log, columns="", wanted=("news_id",), **options):
    """These columns of each sound row, and then why each other row is malformed."""
    if isinstance(log, list):
        Path("log").write_text(json.dumps([{"user_id": "u", "time": TIME} | row for row in log]))
    elif log:
        Path("log").write_text(log)
    found = []
    for source, reader in opened("log", "news", columns, **options)[-1]:
        for rows, events, _ in map(reader.checked, source.batches()):
            found += [list(row.values()) for row in events.select(wanted).to_pylist()]
            found += rows.reasons.drop_null().to_pylist()
    return found


@pytest.mark.parametrize("name", ["{3F2504E0-4F89-11D3-9A0C-0305E82C3301}", "[x]", "[a] b [c]"])
def test_an_id_keeps_its_own_brackets(name):
    assert read([{"news_id": name}, {"news_id": "[7]"}]) == [[name], ["7"]]


def test_the_news_tables_name_fills_no_gap_even_with_ids_that_fit():
    Path("news").write_text("id,title\n1,A\n2,B\n")
    log = [{"id": 1, "article": 2, "clicked": 1}, {"id": 2, "article": None, "clicked": 1}]
    assert read(log, "news_id=article news_id=id") == [["2"]]


def test_an_anonymous_id_gives_way_to_the_next_column():
    log = [{"uid": uid, "aid": "x1", "news_id": "a"} for uid in (0, 0.0, 5)]
    found = read(log, "user_id=uid user_id=aid", ["user_id"], anonymous="0")
    assert found == [["x1"], ["x1"], ["5"]]


def test_a_file_needs_the_column_that_holds_its_articles():
    Path("log").mkdir()
    Path("log/1.csv").write_text(f"user_id,time,page.id\nu,{TIME},a\n")
    Path("log/2.csv").write_text(f"user_id,time,page\nu,{TIME},{{}}\n")
    assert read(None, "news_id=page.id") == [["a"]]
    Path("log/2.csv").write_text(f"user_id,time,article\nu,{TIME},b\n")
    with pytest.raises(InputError, match=r"2\.csv has no column page\.id"):
        read(None, "news_id=page.id")


def test_a_path_through_a_list_gives_a_role_its_one_value():
    lists = [[{}, {"uid": "v"}, {"uid": "v"}], [{}], [], [{"uid": "v"}, {"uid": "w"}]]
    found = read([{"ctx": ctx, "news_id": "a"} for ctx in lists], "user_id=ctx.uid", ["user_id"])
    assert found == [["v"], [None], [None], "several values of ctx.uid"]


def test_a_path_leads_through_two_lists():
    rows = [{"items": [{"id": "a"}, {"id": "b"}]}, {"items": [{"id": "c"}]}]
    assert read([{"rows": rows}], "shown=rows.items.id") == [["a"], ["b"], ["c"]]


def test_places_are_not_for_a_table_that_names_its_columns():
    Path("clicks").write_text(f"user_id,news_id,time\nu,a,{TIME}\n")
    places = "user_id=1 time=2 impression_id=3 news_id=4"
    assert read(f"u,{TIME},L1,a\n", places, ["impression_id"], clicks="clicks") == [["L1"], [None]]


def test_labels_beside_shown_are_split_or_the_row_is_malformed():
    log = [{"shown": "a\x02b", "clicked": label} for label in ("0|1", "0", "", "b", "1")]
    *views, by_id, by_flag = read(log, "shown=shown", ["clicked"])
    assert views == [[False], [True], *[[False]] * 4]
    assert "which were clicked" in by_id and by_flag == by_id


def test_several_clicks_beside_shown_are_split():
    found = read([{"shown": "a|b|c", "news_id": "a|b"}], "", ["news_id", "clicked"])
    assert [name for name, clicked in found if clicked] == ["a", "b"]


def test_a_list_of_one_keeps_its_rows_position():
    log = [{"shown": ["b"], "position": 2, "clicked": 0}, {"shown": ["a"]}]
    [second], [first] = read(log, "shown=shown", ["position"])
    assert second == first + 1


@pytest.mark.parametrize("is_typed", [False, True])
def test_an_empty_list_gives_way_to_the_next_column(is_typed):
    log = [{"user_id": "u", "time": TIME, "x": x, "y": ["b"]} for x in ([], ["a"])]
    pq.write_table(pa.Table.from_pylist(log), "log")
    assert read(None if is_typed else log, "news_id=x news_id=y") == [["b"], ["a"]]


def test_a_zip_keeps_its_partitions():
    with zipfile.ZipFile("log", "w") as archive:
        for label in "01":
            archive.writestr(f"ev/clicked={label}/p.csv", f"user_id,news_id,time\nu,a,{TIME}\n")
    assert read(None, "", ["clicked"]) == [[False], [True]]

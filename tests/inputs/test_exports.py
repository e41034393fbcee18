"""Tables as warehouses export them."""

import gzip
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged
from bigfair.etl.sources.events.hidden_labels import LabelWatch
from bigfair.etl.sources.events.sources import source_of
from bigfair.evaluate.sources import score_table
from bigfair.evaluate.sources.checks import rank_likeness
from bigfair.inputs import delimited
from bigfair.inputs.numbers import numbers_of
from bigfair.inputs.roles import Roles
from bigfair.inputs.tables import read_table_rows, refuse_unused_columns
from bigfair.inputs.values import flags_of, ids_of
from bigfair.store.location import Location
from support import refused

ID = uuid.UUID("c0ffee00-ffff-4bad-8bad-0123456789ab")


def values(place, convert, roles):
    return [
        each for rows in read_table_rows(place, roles) for each in convert(rows, "x").to_pylist()
    ]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_partitions_are_columns_below_the_given_folder_only(tmp_path, kind):
    table = pa.table({"y": [1, 2, 3], "x": ["a/b c", None, "007"]})
    ds.write_dataset(
        table, tmp_path / "x=no", format=kind, partitioning=["x"], partitioning_flavor="hive"
    )
    for place in ("x=no", "x=no/*/*"):
        assert values(tmp_path / place, ids_of, Roles(["x", "y"])) == ["007", None, "a/b c"]
    assert values(tmp_path / "x=no/x=007", ids_of, Roles(["y"], ["x"])) == [None]


def test_nested_fields_in_parquet_and_json_under_any_name(tmp_path):
    rows = [{"page": None}] * 200 + [{"page": {"article": {"id": "7"}}}]
    pq.write_table(
        pa.Table.from_pylist(rows[::-1]).take(list(range(201))[::-1]), tmp_path / "000_0"
    )
    (tmp_path / "part-0").write_bytes(
        gzip.compress(pd.DataFrame(rows).to_json(orient="records", lines=True).encode())
    )
    maps = pa.array(
        [None] * 200 + [[("other", "1"), ("article.id", "7")]], pa.map_(pa.string(), pa.string())
    )
    pq.write_table(pa.table({"page": maps}), tmp_path / "map.csv")
    for file in tmp_path.iterdir():
        assert values(file, ids_of, Roles(["x"], given={"x": ["page.article.id"]})) == [
            None
        ] * 200 + ["7"]


@pytest.mark.parametrize(
    ("column", "convert", "expected"),
    [
        (pa.array([ID.bytes, None], pa.uuid()), ids_of, [str(ID), None]),
        (pa.array([ID.bytes, None], pa.binary()), ids_of, [str(ID), None]),
        (
            pa.array([Decimal(10**25 + 10), 0], pa.decimal128(38, 9)),
            ids_of,
            [str(10**25 + 10), "0"],
        ),
        (pa.array([Decimal(1), 0], pa.decimal128(38, 9)), flags_of, [True, False]),
        (pa.array([Decimal("1.250"), 0], pa.decimal128(38, 9)), numbers_of, [1.25, 0]),
        (
            ["7.0", "7,00", "07.0", "7.10", "v7.0", "611.170000"],
            ids_of,
            ["7", "7", "07.0", "7.10", "v7.0", "611.170000"],
        ),
        (["1.2345678E7", "1.0E7", "3E12"], ids_of, ["12345678", "10000000", "3E12"]),
        (["1,0", "0.000000", "1.0e+00", "0,5"], flags_of, [True, False, True, None]),
    ],
)
def test_typed_and_retyped_values(tmp_path, column, convert, expected):
    pq.write_table(pa.table({"x": column}), tmp_path / "t")
    assert values(tmp_path / "t", convert, Roles(["x"])) == expected


def test_ids_that_a_spreadsheet_has_rounded_are_refused(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1.23457E+11,1\n")
    with pytest.raises(InputError, match="a spreadsheet has rounded"):
        values(tmp_path, ids_of, Roles(["x"]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x;y\n25.000;7,5\n1,250;1\n1.234.567,5;1", [25_000, 1.25, 1_234_567.5]),
        ('x,y\n"25,000",7.5\n1.250,1', [25_000, 1.25]),
        ("x,y\n25.000,7", [25]),
        ('x,y\n"25,000",7', [None]),
        ("x;y\n25.000;7", "may be a decimal mark or separate thousands"),
        ("x;y\n0.5;7\n1;7,5", "both decimal marks, as in 0.5 and 7,5"),
        ('x,y\n25.000,7\n1,"7,5"', "both decimal marks"),
    ],
)
def test_a_file_has_one_decimal_mark_in_all_columns_and_batches(
    tmp_path, monkeypatch, text, expected
):
    monkeypatch.setattr(delimited, "ROWS_AT_ONCE", 1)
    (tmp_path / "t.csv").write_text(text)
    roles = Roles(["x", "y"], numeric=["x", "y"])
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            values(tmp_path, numbers_of, roles)
    else:
        assert values(tmp_path, numbers_of, roles) == expected


def test_a_given_name_may_match_any_file_of_a_table_with_that_role(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "b.csv").write_text("ex,y\n1,2\n")
    refuse_unused_columns(given := {"x": ["ex"]}, [(tmp_path, Roles(["x"], given=given))])
    with pytest.raises(InputError, match="no table with that role has a column ex"):
        refuse_unused_columns(given, [(tmp_path, Roles(["y"], given=given))])


def test_a_json_file_with_no_article_at_all_is_part_of_its_log(tmp_path):
    (tmp_path / "1").write_text('{"user_id": 1}')
    roles = Roles(["user_id", "news_id"])
    with pytest.raises(InputError, match="no column news_id"):
        _ = source_of(tmp_path, "events", roles, Location.of("out")).head
    (tmp_path / "2").write_text('{"user_id": 1, "news_id": 5}')
    source = source_of(tmp_path, "events", roles, Location.of("out"))
    assert [rows["news_id"].to_pylist() for rows in (*source.batches(), source.head)] == [
        [None],
        ["5"],
        ["5"],
    ]


def log_with(tmp_path, name, cells, shown=1):
    rows = {
        "user_id": np.arange(60) // shown,
        "time": 1,
        name: np.resize(np.array(cells, object), 60),
    }
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv")
    return next(read_table_rows(tmp_path / "log.csv", Roles(["user_id", "time"], also_reads=bool)))


@pytest.mark.parametrize(
    ("name", "cells", "shown", "advice"),
    [
        ("hasClicked", [True, False], 1, "clicked=hasClicked"),
        ("target", [1, -1], 1, "clicked=target"),
        ("click_count", [0, 1, 2, 5], 1, "clicked=click_count"),
        ("clicked_at", ["2024-03-01", None], 1, "clicked=clicked_at"),
        ("f7", [1, 0, 0], 3, "clicked=f7"),
        ("action", ["a", "b"], 1, "event=action"),
        ("EventTypeId", [1, 2, 3], 1, "event=EventTypeId"),
        ("what", ["teaser_view", "teaser_click"], 1, "event=what"),
        ("what", ["impression"], 1, "event=what"),
        ("is_mobile", [1, 0, 0], 1, None),
        ("rating", [1, 2, 3, 4, 5], 3, None),
        ("click_position", [0, 1, 2], 1, None),
        ("click_timestamp", range(60), 1, None),
        ("event_name", ["page_view"], 1, None),
        ("event_id", range(30), 1, None),
        ("section", ["reviews", "sport", "reading", "local", "world"], 1, None),
    ],
)
def test_a_column_that_tells_clicks_from_views_is_noticed(tmp_path, name, cells, shown, advice):
    rows = log_with(tmp_path, name, list(cells), shown)
    if advice:
        with pytest.raises(InputError, match=f"--column {advice}"):
            LabelWatch.of(rows)
    else:
        LabelWatch.of(rows).check(rows)


def test_so_is_one_whose_other_values_are_in_a_later_file(tmp_path):
    watch = LabelWatch.of(log_with(tmp_path, "kind", ["click"]))
    with pytest.raises(InputError, match="click, view"):
        watch.check(log_with(tmp_path, "kind", ["view"]))
    with pytest.raises(InputError, match="clicked=label"):
        watch.check(log_with(tmp_path, "label", [0, 1]))


@pytest.mark.parametrize("method", ["first", "min", "max", "average", "dense"])
@pytest.mark.parametrize("best", [0, 1])
def test_ranks_are_known_with_any_rule_for_ties(method, best):
    scores = pd.DataFrame(np.random.default_rng(0).integers(0, 40, (50, 10)))
    ranks = scores.rank(axis=1, method=method).to_numpy() - 1 + best
    assert rank_likeness(Ragged(ranks.ravel(), np.full(50, 10))).sum() > 40


@pytest.mark.parametrize(("low", "high"), [(0, 2), (0, 3), (1, 6), (0, 101)])
@pytest.mark.parametrize("shown", [3, 5, 20])
def test_flags_ratings_and_counts_are_not_taken_for_ranks(low, high, shown):
    scores = np.random.default_rng(0).integers(low, high, 100 * shown).astype(float)
    assert rank_likeness(Ragged(scores, np.full(100, shown))).sum() < 0


def test_too_many_rows_are_refused_before_any_is_read(tmp_path):
    """These files have none of the columns, so reading would end in another message."""
    rows = pa.table({"x": pa.nulls(score_table.MAX_ROWS // 100 + 1)})
    pq.write_table(rows, tmp_path / "0.parquet")
    for number in range(1, 100):
        (tmp_path / f"{number}.parquet").hardlink_to(tmp_path / "0.parquet")
    assert "limit of 150,000,000 rows" in refused("audit", "--scores", tmp_path)

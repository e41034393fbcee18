"""Values as warehouses export them."""

import gzip
import uuid
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from bigfair.core.errors import InputError
from bigfair.events.ids import ids_of
from bigfair.inputs import delimited
from bigfair.inputs.reader import read_table_rows, refuse_unused_columns
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import flags_of, floats_of, segment_value, segment_values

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
        (pa.array([Decimal("1.250"), 0], pa.decimal128(38, 9)), floats_of, [1.25, 0]),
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
        ("x;y\n−0,25;7,5\n1\xa0234\u202f567,5;1\n1\xa023;1", [-0.25, 1_234_567.5, None]),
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
            values(tmp_path, floats_of, roles)
    else:
        assert values(tmp_path, floats_of, roles) == expected


def test_a_given_name_may_match_any_file_of_a_table_with_that_role(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "b.csv").write_text("ex,y\n1,2\n")
    refuse_unused_columns(given := {"x": ["ex"]}, [(tmp_path, Roles(["x"], given=given))])
    with pytest.raises(InputError, match="no table with that role has a column ex"):
        refuse_unused_columns(given, [(tmp_path, Roles(["y"], given=given))])


def test_a_segment_is_the_same_in_parquet_in_text_and_in_a_request(tmp_path):
    cells, expected = [" phone ", "TRUE", "7.0", "NA", "null"], ["phone", "true", "7", "NA", None]
    pq.write_table(pa.table({"x": cells, "y": [1] * 5}), tmp_path / "t")
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{cell},1\n" for cell in cells))
    assert values(tmp_path, segment_values, Roles(["y"], segments=["x"])) == 2 * expected
    assert list(map(segment_value, cells)) == expected

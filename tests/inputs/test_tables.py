"""Tables as people save them."""

import gzip
import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.core.errors import InputError
from bigfair.inputs.files import list_files
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import Rows
from bigfair.inputs.tables import read_rows
from bigfair.inputs.times import parse_time, times_of
from bigfair.inputs.values import flags_of, ids_of

ROLES = Roles(("news_id", "title"), ("category",), {"news_id": ["article"]})
EXPECTED = [
    {"news_id": "007", "title": 'Café, "the best"; really'},
    {"news_id": "7", "title": "Two\nlines"},
]
CSV = 'news_id,title\n007,"Café, ""the best""; really"\n7,"Two\nlines"\n'
SEMICOLONS = CSV.replace("d,", "d;").replace("7,", "7;")


def read(file, content):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    [named] = list_files(file)
    return list(read_rows(named, ROLES))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace('"\n', '"\r\n').replace("title\n", "title\r\n")),
        ("a.csv", "sep=;\nMy export;\n\n;\n" + SEMICOLONS + ";\n\n"),
        ("a.csv", CSV.replace("news_id,title", " News ID , TITLE ")),
        ("a.csv", CSV.replace("news_id,title", "Article:token,title:token_seq")),
        ("a.csv", CSV.replace("\n7,", "\nnews_id,title\n7,")),
        ("a.tsv", SEMICOLONS.replace("d;", "d\t").replace("7;", "7\t")),
        ("A.CSV.GZ", gzip.compress(CSV.encode())),
        ("a.jsonl", "\n\n".join(map(json.dumps, EXPECTED)).replace('"7"', "7")),
    ],
)
def test_every_way_to_save_a_table_reads_the_same(tmp_path, name, content):
    [rows] = read(tmp_path / name, content)
    assert rows.table.to_pylist() == EXPECTED
    assert rows.reasons.null_count == 2


def test_quotes_in_tab_separated_text_are_plain_unless_all_are_quoting(tmp_path):
    titles = ['"Never closed', "Plain", 'Closes here"', '"Whole"']
    text = "news_id\ttitle\n" + "".join(f"{n}\t{title}\n" for n, title in enumerate(titles))
    assert read(tmp_path / "a.tsv", text)[0]["title"].to_pylist() == titles


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV.encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", CSV + '8,"open\n9,x\n', "line 5: a quote is out of place"),
        ("a.csv", CSV + "x" * 2**20 + "x\n", "line 5: longer than the limit"),
        ("a.csv", "1,Title\n2,Other\n", "needs a header row"),
        ("a.csv", "news_id,Title,TITLE\n", "2 columns that could be title"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "cut short or damaged"),
        ("a.parquet", CSV, "cut short or damaged"),
        ("a.json", json.dumps(EXPECTED, indent=1), "not JSON Lines"),
        ("a.xlsx", "PK", "are not read"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name, content)


def test_folders_and_globs_leave_litter_out(tmp_path):
    for name in ("day=1/a.csv", "day=2/b.csv", "day=2/_SUCCESS", "day=2/.b.csv.crc", "c.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")

    def found(pattern):
        return "".join(file.location.name[0] for file in list_files(tmp_path / pattern))

    assert [found(p) for p in (".", "*.csv", "day=*", "**/b.*", "day=[1]/*")] == [
        "cab",
        "c",
        "ab",
        "b",
        "a",
    ]


def test_parquet_pieces_number_their_rows_as_the_whole_file_does(tmp_path):
    table = pa.table({"article": range(10), "title": pa.array(["t"] * 10).dictionary_encode()})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    batches = list(read_rows(list_files(tmp_path)[0], ROLES, range(2, 4)))
    assert [line for rows in batches for line in rows.lines] == [7, 8, 9, 10]
    assert [i for rows in batches for i in ids_of(rows, "news_id").to_pylist()] == list("6789")


def column(values, kind=None):
    return Rows.of("table", [], pa.table({"time": pa.array(values, kind)}), 1)


def test_ids_and_flags_of_any_type():
    assert ids_of(column([1e10, float("nan"), None]), "time").to_pylist() == [
        "10000000000",
        None,
        None,
    ]
    assert ids_of(column(["007", "\\N", "NULL", ""]), "time").to_pylist() == [
        "007",
        None,
        None,
        None,
    ]
    flags = flags_of(column(["1", "TRUE", "1.0", "10", "0", "No", "0.0", "-1", "0.5"]), "time")
    assert flags.to_pylist() == [True] * 4 + [False] * 3 + [None] * 2


MOMENT = datetime(2019, 11, 9, 8, 42, 51, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "time_format"),
    [
        ("2019-11-09T08:42:51Z", None),
        ("2019-11-09 08:42:51", None),
        ("2019-11-09 08:42:51.000 UTC", None),
        ("2019-11-09t09:42:51+01:00", None),
        ("2019-11-09 03:42:51 -0500", None),
        ("2019/11/9 8:42:51", None),
        ("1573288971", None),
        ("1573288971.0", None),
        ("1573288971000", None),
        ("1573288971000", "ms"),
        ("09.11.2019 08:42:51", "%d.%m.%Y %H:%M:%S"),
        ("20191109084251", "%Y%m%d%H%M%S"),
    ],
)
def test_times_in_any_spelling_and_machine_zone(text, time_format, far_time_zone):
    assert parse_time(text, time_format) == MOMENT.timestamp() * 10**6


@pytest.mark.parametrize(
    "text",
    [
        "09/11/2019 08:42",
        "11/9/19",
        "20191109",
        "20191109084251",
        "1.57329E+09",
        "43778.36",
        "0",
        "",
    ],
)
def test_an_ambiguous_time_is_not_guessed(text):
    assert parse_time(text) is None


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (MOMENT, pa.timestamp("ns", "Asia/Tokyo")),
        (MOMENT.replace(tzinfo=None), pa.timestamp("s")),
        (1573288971, pa.uint32()),
        (1573288971000.0, pa.float64()),
    ],
)
def test_typed_times(value, kind, far_time_zone):
    assert times_of(column([value, None], kind), None).to_pylist() == [1573288971 * 10**6, None]

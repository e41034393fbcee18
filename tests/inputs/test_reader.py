"""Tables as people save them."""

import gzip
import io
import json
import pickle
import random
import zipfile
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.core.errors import InputError
from bigfair.evaluate.predictions import open_predictions
from bigfair.events.ids import ids_of
from bigfair.inputs import json_text
from bigfair.inputs.delimited import cut_into_chunks
from bigfair.inputs.files import list_files, read_toml
from bigfair.inputs.reader import read_rows, refuse_unused_columns
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import Rows, flags_of

ROLES = Roles(("news_id", "title"), ("category",), {"news_id": ["article"]})
EXPECTED = [
    {"news_id": "007", "title": 'Café, "the best"; really'},
    {"news_id": "7", "title": "Two\nlines"},
]
CSV = 'news_id,title\n007,"Café, ""the best""; really"\n7,"Two\nlines"\n'
SEMICOLONS = CSV.replace("d,", "d;").replace("7,", "7;")


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def read(file, content, roles=ROLES, encoding=None):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    [named] = list_files(file)
    return list(read_rows(replace(named, encoding=encoding), roles))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace('"\n', '"\r\n').replace("title\n", "title\r\n")),
        ("a.csv", "sep=;\nMy export;\n\n;\n" + SEMICOLONS + ";\n\n"),
        ("a.csv", CSV.replace("news_id,title", " News ID , TITLE ")),
        ("a.csv", CSV.replace("news_id,title", "Article:token,title:token_seq")),
        ("a.csv", CSV.replace("\n7,", "\nnews_id,title\n7,")),
        ("a.csv", "\ufeff" + CSV.replace("\n7,", "\n\ufeffnews_id,title\n7,")),
        ("a.tsv", SEMICOLONS.replace("d;", "d\t").replace("7;", "7\t")),
        ("A.CSV.GZ", gzip.compress(CSV.encode())),
        ("a.jsonl", "\n\n".join(map(json.dumps, EXPECTED)).replace('"7"', "7")),
        ("a.json", json.dumps(EXPECTED, indent=1)),
        ("a.json", "\n".join(json.dumps(each, indent=1) for each in EXPECTED)),
        ("array", gzip.compress(json.dumps(EXPECTED).encode("utf-8-sig"))),
        ("a.csv.zip", zipped({"export/a.csv": CSV, "__MACOSX/._a.csv": "\0", "empty": ""})),
        ("a.zip", zipped({"a.json.gz": gzip.compress(json.dumps(EXPECTED).encode())})),
        ("a.zip", zipped({"a.parquet": parquet(EXPECTED)})),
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
        ("a.json", "7\n8\n", "not JSON Lines"),
        ("a.json", json.dumps({"posts": EXPECTED}), r"(?s)a list inside one object.*jq \.posts"),
        ("a.json", json.dumps({"title": "Feed", "items": EXPECTED}, indent=1), "list inside one"),
        ("a.json", json.dumps({"posts": EXPECTED * 20_000}), "list inside one object"),
        ("a.json", json.dumps(EXPECTED, indent=1)[:-9], "line 6: the JSON at .* is cut short"),
        ("a.csv", CSV.encode("utf-16"), r"line 1: not UTF-8 text. Save the file as UTF-8\.$"),
        ("a.csv", CSV.encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "news_id,title\n1,Plain\n".encode("utf-16-be"), "not UTF-8"),
        ("a.csv", CSV.encode() + b"8,Plain\n" * 5_000 + b"9,Caf\xe9\n", "line 5005: not UTF-8"),
        ("a.csv", "1,Title\n", "needs a header row"),
        ("a.xlsx", "PK", "are not read"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    "content",
    [
        zipped({"[Content_Types].xml": "<Types/>", "xl/workbook.xml": "<workbook/>"}),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + random.Random(0).randbytes(500),
        b"SQLite format 3\0\x10" + bytes(4_000),
        b"Obj\x01\x04\x14avro.codec\x08null\xff",
        b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n" + b"1 0 obj\n" * 100 + b"\0",
        pickle.dumps(EXPECTED),
        random.Random(1).randbytes(5_000),
    ],
)
def test_no_reader_asks_to_save_as_utf8_what_is_no_text(tmp_path, content):
    for encoding in (None, "utf-8", "latin-1"):
        with pytest.raises(InputError, match="are not read"):
            read(tmp_path / "a.csv", content, encoding=encoding)
    [file] = list_files(tmp_path)
    for reader in (
        lambda: list(file.lines()),
        lambda: cut_into_chunks(file.location, file.name),
        lambda: read_toml(tmp_path / "a.csv"),
    ):
        with pytest.raises(InputError, match="is not a text file"):
            reader()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", [CSV, json.dumps(EXPECTED, ensure_ascii=False)])
def test_another_encoding_is_read_only_when_it_is_named(tmp_path, text, encoding):
    file, content = tmp_path / "table", text.encode(encoding)
    assert read(file, content, encoding=encoding)[0].table.to_pylist() == EXPECTED
    with pytest.raises(InputError, match="--encoding"):
        read(file, content, encoding="utf-8")
    with pytest.raises(InputError, match="not UTF-16 text"):
        read(file, text, encoding="utf-16")


def test_a_json_array_is_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(json_text, "BYTES_AT_ONCE", 100_003)
    articles = [{"news_id": str(number), "title": "é" * 1_000} for number in range(1_500)]
    [rows] = read(tmp_path / "a.json", json.dumps(articles, ensure_ascii=False))
    assert rows.table.to_pylist() == articles


@pytest.mark.parametrize(
    "header", ["", "My export\n", "kind\tuid\tcookie\twhen\n", "c1\tc2\tc3\tc4\n", "1\t2\t3\t4\n"]
)
def test_a_number_is_a_columns_place(tmp_path, header):
    roles = Roles(("user_id", "time"), given={"user_id": ["2", "3"], "time": ["4"]})
    text = header + "time\t4\tc1\t2024-03-01 10:00\nweb\t\tc2\t1709287200\n"
    assert read(tmp_path / "a.tsv", text, roles)[0].table.to_pydict() == {
        "user_id": ["4", "c2"],
        "time": ["2024-03-01 10:00", "1709287200"],
    }
    refuse_unused_columns(roles.given, [(tmp_path, roles)])


@pytest.mark.parametrize("text", ["0,1\nN1,Title\n", "news_id,title\nN1,Title\n"])
def test_a_name_comes_before_a_place(tmp_path, text):
    roles = Roles(("news_id", "title"), given={"news_id": ["0", "2"], "title": ["1"]})
    [rows] = read(tmp_path / "a.csv", text, roles)
    assert rows.table.to_pylist() == [{"news_id": "N1", "title": "Title"}]


def test_a_role_with_several_columns_takes_the_first_that_is_not_empty(tmp_path, capsys):
    table = [{"id": 7.0, "cookie": "a"}, {"id": float("nan"), "cookie": "b"}, {"cookie": "NULL"}]
    roles = Roles(["user_id"], given={"user_id": ["id", "cookie"]})
    [rows] = read(tmp_path / "a", parquet(table), roles)
    assert ids_of(rows, "user_id").to_pylist() == ["7", "b", None]
    refuse_unused_columns(roles.given, [(tmp_path, roles)])
    assert "the first of id, cookie that" in capsys.readouterr().err


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_dotted_path_leads_into_text(tmp_path, spell):
    cells = [spell({"page": {"id": 7}}), spell({}), None, '{"page": {"id']
    table = [{"title": "T", "more": cell} for cell in cells]
    roles = replace(ROLES, given={"news_id": ["more.page.id"]})
    for content in (parquet(table), json.dumps(table), pd.DataFrame(table).to_csv()):
        [rows] = read(tmp_path / "table", content, roles)
        assert rows["news_id"].to_pylist() == ["7", None, None, None]
        assert rows.reasons.to_pylist() == [None, None, None, "malformed JSON in more"]
        with pytest.raises(InputError, match=r"Did you mean more\.page\.id"):
            read(tmp_path / "table", content, replace(ROLES, given={"news_id": ["more.page.di"]}))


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


@pytest.mark.parametrize("header", ["", "key,text,day\n"])
@pytest.mark.parametrize("missing", ["", "\\N"])
def test_a_first_row_that_lacks_a_date_is_no_header(tmp_path, header, missing):
    places = {"news_id": ["1"], "title": ["2"], "published": ["3"]}
    text = f"{header}N1,First,{missing}\nN2,Second,2024-03-01\nN3,Third,2024-03-02\n"
    [rows] = read(tmp_path / "a.csv", text, Roles(("news_id", "title"), ["published"], places))
    assert rows["news_id"].to_pylist() == ["N1", "N2", "N3"]


def test_a_zip_of_predictions_is_a_table_unless_it_holds_a_text_file(tmp_path):
    (file := tmp_path / "p.zip").write_bytes(
        zipped({"p.csv": "impression_id,news_id,score\n1,a,2"})
    )
    [opened] = open_predictions([str(file)], [])
    assert next(opened.read(opened.files[0]))["impression_id"].to_pylist() == ["1"]
    for name, cause in (("prediction.txt", "not a leaderboard line"), ("p.md", "0 text files")):
        file.write_bytes(zipped({name: "1 2,1"}))
        with pytest.raises(InputError, match=cause):
            open_predictions([str(file)], [])

"""Files that are small, and stand for far more than their size or for other rows than they hold."""

import json
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.core.errors import InputError
from bigfair.inputs.reader import read_table_rows
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import BYTES_AT_ONCE
from grids import grid
from support import finish, start

ROLES = Roles(["x"])
ROW = {"user_id": "u", "time": 1_700_000_000, "arm": "old", "news_id": "7"}


def read(place):
    return list(read_table_rows(place, ROLES))


def lists_of(lengths):
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths]), np.zeros(sum(lengths), np.int32))


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl", "json"])
def test_a_batch_is_bounded_in_bytes(tmp_path, kind):
    rows, file = [{"x": "a" * 500_000, "y": 1}] * 30, tmp_path / "table"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    else:
        texts = {"csv": "x,y\n" + f"{rows[0]['x']},1\n" * 30, "json": json.dumps(rows)}
        file.write_text(texts.get(kind) or "\n".join(map(json.dumps, rows)))
    batches = read(file)
    assert np.all(np.diff(lines := np.concatenate([each.lines for each in batches])) >= 0)
    assert len(lines) == 30 and max(each.table.nbytes for each in batches) <= 2 * BYTES_AT_ONCE


@pytest.mark.parametrize("lengths", [[5_000_000], [1] * 50 + [2_000_000]])
def test_a_parquet_row_past_the_limit_is_refused(tmp_path, lengths):
    pq.write_table(pa.table({"x": lists_of(lengths), "y": lengths}), tmp_path / "t")
    with pytest.raises(InputError, match="more than the limit of 4 MiB"):
        read(tmp_path)
    assert sum(map(len, read_table_rows(tmp_path, Roles(["y"])))) == len(lengths)


@pytest.mark.parametrize(
    ("length", "nested"),
    grid([1_000_000, 5_000_000], [False, True], quick=[(1_000_000, False), (5_000_000, True)]),
)
def test_a_long_cell_that_many_rows_repeat_is_not_unpacked_for_all_at_once(
    tmp_path, length, nested
):
    cells = pa.DictionaryArray.from_arrays(np.int32([0] + [1] * 599), ["a", "a" * length])
    cells = pa.ListArray.from_arrays(range(601), cells) if nested else cells
    pq.write_table(pa.table({"x": cells}), tmp_path / "t", store_schema=False)
    program = (
        "import sys, pyarrow as pa\n"
        "from bigfair.inputs.reader import InputError, Roles, read_table_rows\n"
        "try: told = next(read_table_rows(sys.argv[1], Roles(['x']))).lines[0]\n"
        "except InputError: told = 'refused'\n"
        "print(told, pa.default_memory_pool().max_memory())"
    )
    told, peak = finish(start(sys.executable, "-c", program, tmp_path / "t")).out.split()
    assert told == ("1" if length < BYTES_AT_ONCE else "refused") and int(peak) < 400e6


def test_long_texts_with_no_dictionary_are_read(tmp_path):
    table, delta = pa.table({"x": ["a" * 100_000, "b"]}), "DELTA_BYTE_ARRAY"
    pq.write_table(table, tmp_path / "t", use_dictionary=False, column_encoding=delta)
    assert read(tmp_path)[0]["x"].to_pylist() == table["x"].to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["one list", "many lists", "long lines", "long cells"])
def test_a_log_past_a_limit_is_refused_within_3_gb(tmp_path, form):
    file = tmp_path / "log"
    if form == "long lines":
        with file.open("w") as text:
            text.writelines([json.dumps(ROW | {"shown": ["N12345"] * 50_000}) + "\n"] * 3_000)
    elif form == "long cells":
        table = pa.Table.from_pylist([ROW | {"shown": "7"}] * 60_000).drop_columns("user_id")
        ids = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), ["u" * 5_000_000])
        pq.write_table(table.append_column("user_id", ids), file, store_schema=False)
    else:
        lists = lists_of([20_000_000] if form == "one list" else [10_000] * 5_000)
        pq.write_table(pa.Table.from_pylist([ROW] * len(lists)).append_column("shown", lists), file)
    command = [sys.executable, "-m", "bigfair.cli", "experiment", "--events", file]
    limited = ["bash", "-c", 'ulimit -v 3000000; exec "$@"', "-", *command]
    told = finish(start(*limited, "--control", "old", "--column", "shown=shown"), status=2).err
    assert "limit of" in told and "Traceback" not in told


@pytest.mark.parametrize("mark", ["_delta_log/0.json", ".hoodie/x", "metadata/v1.metadata.json"])
def test_a_table_whose_log_removes_files_is_not_read_as_plain_files(tmp_path, mark):
    for path in (f"t/{mark}", "t/day=1/a.csv", "other/a.csv"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("x,y\n1,2\n")
    for place in ("t", ".", "t/*/*.csv", *(["t/day=1"] if mark[0] in "._" else [])):
        with pytest.raises(InputError, match="rows that were deleted or replaced"):
            read(tmp_path / place)
    assert len(read(tmp_path / "o*")) == 1


def test_a_flipped_bit_in_a_page_with_a_checksum_is_noticed(tmp_path):
    table, file = pa.table({"x": ["reader"]}), tmp_path / "t"
    pq.write_table(
        table, file, compression="none", write_page_checksum=True, write_statistics=False
    )
    file.write_bytes(file.read_bytes().replace(b"reader", b"readdr"))
    with pytest.raises(InputError, match="damaged"):
        read(file)


def test_a_zip_is_opened_once_and_deflate64_is_named(tmp_path, monkeypatch):
    with zipfile.ZipFile(file := tmp_path / "t.zip", "w") as archive:
        for number in range(5):
            archive.writestr(f"{number}.csv", "x,y\n1,2\n")
    opened, zip_file = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda file: opened.append(file) or zip_file(file))
    assert (len(read(file)), len(opened)) == (5, 1)
    content = bytearray(file.read_bytes())
    content[content.index(b"PK\x01\x02") + 10] = 9  # its first file's method
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"(?s)Deflate64.*Unpack it yourself"):
        read(file)

"""Whom a table of readers names."""

import json
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import traces
from bigfair.store import Dataset, service
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location
from bigfair.store.service import EVENTS, MERGES, ServiceLog, erased_id
from support import ROOT, bigfair
from traces import files_that_name

READERS = ["U100", "U1001", "1.23457E+11", "1.2345678E7", "auth0|5"]


def write_log(folder):
    events = pa.Table.from_pylist([{"user_id": each} for each in READERS], EVENTS)
    ServiceLog(Location.of(folder)).add_events("1-a", date(2024, 3, 5), events)


def erased_from(log):
    return set(READERS) - set(pq.read_table(log / "events")["user_id"].to_pylist())


@pytest.fixture
def forget(tmp_path):
    write_log(tmp_path / "log")

    def run(table, *flags, status=0):
        (tmp_path / "users").write_bytes(table if isinstance(table, bytes) else table.encode())
        told = bigfair(
            "forget", tmp_path / "log", "--users", tmp_path / "users", *flags, status=status
        )
        return erased_from(tmp_path / "log"), told.err

    return run


def parquet(ids):
    pq.write_table(pa.table({"user_ids": [ids]}), content := pa.BufferOutputStream())
    return content.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "table",
    [
        (ROOT / "tests/cases/id-list-in-a-cell/request.json").read_text(),
        json.dumps({"user_ids": READERS[:2]}, indent=1),
        "ticket,user_ids\n1,\"['U100', 'U1001']\"\n",
        parquet(READERS[:2]),
    ],
)
def test_a_cell_may_list_several_readers(forget, table):
    assert forget(table, "--column", "user_id=user_ids")[0] == {"U100", "U1001"}


@pytest.mark.parametrize("cell", ["U100;U1001", "[U100]", "{U100}", '"(U100, U1001)"', "'U100'"])
def test_what_may_be_a_list_is_not_taken_for_an_unknown_reader(forget, cell):
    assert "a list of readers" in forget(f"ticket,user_id\n1,{cell}\n", status=2)[1]
    for _ in range(2):
        assert forget("ticket,user_id\n1,auth0|5\n")[0] == {"auth0|5"}


def test_an_id_that_looks_rounded_is_erased_if_a_service_logged_it_and_else_refused(forget):
    assert "a spreadsheet has rounded" in forget("9.87654E+11\n", status=2)[1]
    assert forget("1.23457E+11\n12345678\n")[0] == {"1.23457E+11", "1.2345678E7"}


def test_a_write_that_was_under_way_leaves_out_who_was_forgotten_meanwhile(tmp_path, monkeypatch):
    def slow_write(table, file, write=service._write):
        Forgotten().adding(["U100"]).write(Location.of(tmp_path))
        write(table, file)

    monkeypatch.setattr(service, "_write", slow_write)
    write_log(tmp_path)
    assert erased_from(tmp_path) == {"U100"}


@pytest.mark.parametrize("table", [["U100"], ["U100", "U1001"], ["U1001"]])
def test_erasing_a_visitor_without_their_account_says_what_is_left(forget, tmp_path, table):
    merge = {"time": 0, "user_id": "U100", "merged_into": "U1001"}
    ServiceLog(Location.of(tmp_path / "log")).add_merges(
        "2-a", pa.Table.from_pylist([merge], MERGES)
    )
    told = forget("\n".join(table))[1]
    assert ("erase the accounts too" in told) == (table == ["U100"]) and "U100" not in told
    assert files_that_name("U100", tmp_path / "log") == []


def test_a_visitor_who_is_known_only_by_a_hash_is_found_in_a_dataset(stored):
    visitor = Dataset.open(stored / "dataset").impressions("test").head(1)["user_id"][0].as_py()
    merge = {"time": 0, "user_id": erased_id(visitor), "merged_into": "account"}
    ServiceLog(Location.of(stored / "new")).add_merges("1-a", pa.Table.from_pylist([merge], MERGES))
    traces.forget(["account"], stored / "dataset", stored / "new")
    assert files_that_name(visitor, stored / "dataset") == []

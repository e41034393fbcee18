"""MIND's files as people have them."""

import csv
import io
import json

import pytest

from bigfair.core.errors import InputError
from bigfair.etl.ledger import Ledger
from bigfair.etl.mind import BehaviorsReader, read_news
from bigfair.inputs import delimited
from bigfair.inputs.delimited import cut_into_chunks
from bigfair.inputs.files import list_files
from bigfair.store.location import Location
from support import BEHAVIORS, NEWS, tsv


def from_spreadsheet(rows, separator):
    csv.writer(saved := io.StringIO(), delimiter=separator).writerows(rows)
    return saved.getvalue()


def saved_forms(rows, header):
    return [
        "\ufeff" + tsv(rows, end="\r\n"),
        tsv([["An export"], [], header, *rows[:1], [""] * len(header), *rows[1:]]).rstrip("\n"),
        tsv([[*row, ""] for row in rows]),
        from_spreadsheet(rows, "\t"),
        from_spreadsheet([header, *rows], ";"),
        from_spreadsheet([row[::-1] for row in (header, *rows)], ","),
    ]


def behaviors(folder, content):
    (folder / "behaviors.tsv").write_bytes(content.encode())
    chunks, _ = cut_into_chunks(Location.of(folder / "behaviors.tsv"), "")
    tables = BehaviorsReader("train", "", chunks, []).read(chunks)
    return [row for table in tables for row in table.drop_columns("line").to_pylist()]


@pytest.mark.parametrize(
    "content",
    [
        *saved_forms(BEHAVIORS, ["Impression ID", "User ID", "Time", "History", "Impressions"]),
        tsv(BEHAVIORS).replace("11/9/2019 6:42:51 PM", "2019-11-09T18:42:51").replace("AM", "am"),
        *(
            tsv([[*row[:3], *(save(ids.split()) for ids in row[3:])] for row in BEHAVIORS])
            for save in (str, json.dumps, ",".join, lambda ids: "{" + ",".join(ids) + "}")
        ),
        tsv([[*row[:3], row[3] or "nan", row[4]] for row in BEHAVIORS]),
    ],
)
def test_behaviors_read_the_same(tmp_path, content):
    assert behaviors(tmp_path, content) == behaviors(tmp_path, tsv(BEHAVIORS))


def test_chunks_may_end_anywhere(tmp_path, monkeypatch):
    expected = behaviors(tmp_path, tsv(BEHAVIORS))
    for size in range(40, 120):
        monkeypatch.setattr(delimited, "CHUNK_BYTES", size)
        assert behaviors(tmp_path, tsv(BEHAVIORS, end="\r\n")) == expected


def test_the_early_layout_has_no_impression_ids(tmp_path):
    expected = [row | {"impression_id": None} for row in behaviors(tmp_path, tsv(BEHAVIORS))]
    assert behaviors(tmp_path, tsv([row[1:] for row in BEHAVIORS])) == expected


@pytest.mark.parametrize(
    "content",
    [
        *saved_forms(NEWS, ["News ID", "Category", "Subcategory", "Title"]),
        tsv(NEWS * 2),
        tsv(NEWS).replace(" ", "\u00a0"),
    ],
)
def test_news_read_the_same(tmp_path, content):
    (tmp_path / "news.tsv").write_bytes(content.encode())
    Ledger(Location.of(tmp_path), 0).add_articles(news := read_news(list_files(tmp_path)[0]))
    assert [list(row.values()) for row in news.table.to_pylist()] == [
        [row[0], row[3], row[1], *[None] * 5] for row in NEWS
    ]


def test_an_abstract_does_not_pass_for_a_title(tmp_path):
    (tmp_path / "news.tsv").write_text(
        "N1\tsports\tTitle\tAbstract\thttps://example.com/1\t[]\t[]\n"
    )
    with pytest.raises(InputError, match="another is missing"):
        Ledger(Location.of(tmp_path), 0).add_articles(read_news(list_files(tmp_path)[0]))

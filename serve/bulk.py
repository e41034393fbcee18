"""`embed`: users' tables of articles or histories, to a table of vectors with a row for each row."""

import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.histories import HISTORY_LIMIT
from bigfair.inputs.roles import ColumnNames, Roles
from bigfair.inputs.rows import Rows, read_table_rows
from bigfair.inputs.values import ids_of, text_of
from bigfair.serve.folder import vector_column
from bigfair.serve.recommender import Recommender
from bigfair.store.location import Location, Place

NEWS_ROLES, HISTORY_ROLES = ("news_id", "title", "category"), ("user_id", "history")

_MIND_NEWS = ("news_id", "category", "subcategory", "title", "abstract", "url")
_MIND_NEWS_LAYOUTS = _MIND_NEWS[:4], (*_MIND_NEWS, "entities", "abstract entities")
_MIND_BEHAVIORS = ("impression_id", "user_id", "time", "history", "impressions")
_ROWS_AT_ONCE = 4_096


def split_ids(text: str) -> list[str]:
    """Between spaces or separators, also as Python or JSON prints a list."""
    return re.findall(r"""[^\s,;|\[\]"']+""", text)


def read_articles(place: Place, names: ColumnNames) -> Iterator[pa.Table]:
    roles = Roles(NEWS_ROLES[:2], NEWS_ROLES[2:], names, _MIND_NEWS_LAYOUTS)
    articles = untitled = 0
    for rows in read_table_rows(place, roles):
        ids = ids_of(rows, "news_id")
        rows.reject(ids.is_null(), "an article without an id").insist()
        titles = text_of(rows, "title").fill_null("")
        articles, untitled = articles + len(ids), untitled + titles.to_pylist().count("")
        yield from _pieces(pa.table([ids, titles, ids_of(rows, "category")], list(NEWS_ROLES)))
    if untitled:
        warn(f"{untitled:,} of {articles:,} articles have no title, so their vectors say nothing.")


def news_vectors(recommender: Recommender, place: Place, names: ColumnNames) -> Iterator[pa.Table]:
    for news in read_articles(place, names):
        vectors = recommender.embed_news(news["title"].to_pylist(), news["category"].to_pylist())
        yield news.append_column("vector", vector_column(vectors))


def user_vectors(recommender: Recommender, place: Place, names: ColumnNames) -> Iterator[pa.Table]:
    clicks = unknown = 0
    for rows in read_table_rows(place, Roles(HISTORY_ROLES, (), names, (_MIND_BEHAVIORS,))):
        rows.insist()
        table = pa.table([ids_of(rows, "user_id"), _histories(rows)], list(HISTORY_ROLES))
        for some in _pieces(table):
            histories = [(each or [])[-HISTORY_LIMIT:] for each in some["history"].to_pylist()]
            clicks += sum(map(len, histories))
            unknown += sum(each not in recommender for history in histories for each in history)
            with warnings.catch_warnings(action="ignore"):  # They are counted instead.
                vectors = recommender.embed_histories(histories, some["user_id"].to_pylist())
            yield some.select(["user_id"]).append_column("vector", vector_column(vectors))
    finding = f"{unknown:,} of {clicks:,} clicks are on ids that the model has no article for"
    if 2 * unknown > clicks:
        raise InputError(f"{place}: {finding}.\nExport the run with the --dataset that has them.")
    if unknown:
        warn(f"{finding}, and are left out.")


def write_vectors(batches: Iterable[pa.Table], out: Location) -> int:
    """Returns how many. The file appears only once all the input has proved sound."""
    rows, writer = 0, None
    with tempfile.TemporaryFile() as whole:
        try:
            for batch in batches:
                writer = writer or pq.ParquetWriter(whole, batch.schema, use_dictionary=False)
                writer.write_table(batch)
                rows += batch.num_rows
                if batch.num_rows == _ROWS_AT_ONCE:
                    note(f"Embedded {rows:,} rows")
        finally:
            if writer:
                writer.close()
        whole.seek(0)
        with out.writer() as file:
            shutil.copyfileobj(whole, file)
    return rows


def _pieces(table: pa.Table) -> Iterator[pa.Table]:
    return (table.slice(first, _ROWS_AT_ONCE) for first in range(0, table.num_rows, _ROWS_AT_ONCE))


def _histories(rows: Rows) -> pa.Array:
    lists, column = pa.list_(pa.string()), rows["history"]
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType)
    if is_list and not pa.types.is_nested(column.type.value_type):
        return column.cast(lists)
    return pa.array([split_ids(text or "") for text in ids_of(rows, "history").to_pylist()], lists)

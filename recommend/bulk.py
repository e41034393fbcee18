"""Users' tables of articles and histories, for `embed` and `recommend`."""

import json
import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.options import ColumnMap, column_pairs
from bigfair.core.ragged import HISTORY_LIMIT
from bigfair.events.articles import Articles, listed_articles
from bigfair.events.ids import ids_of
from bigfair.events.log import behavior_columns
from bigfair.inputs.files import list_files
from bigfair.inputs.reader import read_table_rows, refuse_unused_columns
from bigfair.inputs.roles import Roles, parse_columns
from bigfair.inputs.rows import Rows, names_of, split_ids
from bigfair.recommend.model import fastest_device
from bigfair.recommend.recommender import Recommender
from bigfair.store.location import Location, Place
from bigfair.store.model import MODEL, ModelFolder, vector_column
from bigfair.store.ownership import replaceable_file
from bigfair.store.tables import write_stream

NEWS_ROLES = ("news_id", "title", "category", "abstract")
HISTORY_ROLES = ("user_id", "history")

_ROWS_AT_ONCE = 4_096
_MARK = {b"made_by": b"bigfair embed"}


def embed_table(
    model: ModelFolder, table: Place, column: ColumnMap, out: Place, is_news: bool
) -> int:
    target = Location.of(out)
    if target.is_folder() or not target.name.lower().endswith(".parquet"):
        raise InputError(f"--out is {out}. Give the name of a file that ends in .parquet.")
    if MODEL.is_one(target.resolved().parent):
        raise InputError(f"--out is {out}, which is in a model's folder. Choose another.")
    inputs = [file.location for file in list_files(table)]
    file = replaceable_file(target, "`embed`", _holds_vectors, inputs)
    recommender = Recommender(model, fastest_device())
    pieces = (_news_vectors if is_news else _user_vectors)(recommender, table, column)
    return write_stream(file, _with_progress(pieces), _MARK, use_dictionary=False)


def take_in_news(recommender: Recommender, table: Place, column: ColumnMap) -> None:
    articles = read_news(table, column)
    recommender.remove_news(articles.unpublished)
    news = articles.table.select([*NEWS_ROLES, "published", "tags", "data"])
    ids, *fields, data = news.to_pydict().values()
    fields.append([each and json.loads(each) for each in data])
    recommender.add_news(*(dict(zip(ids, each, strict=True)) for each in fields))


def read_news(place: Place, column: ColumnMap) -> Articles:
    articles = listed_articles(place, column)
    news = articles.table
    if untitled := news["title"].to_pylist().count(""):
        warn(f"{untitled:,} of {len(news):,} articles have no title, so their vectors say nothing.")
    return articles


def _news_vectors(recommender: Recommender, place: Place, column: ColumnMap) -> Iterator[pa.Table]:
    for news in _pieces(read_news(place, column).table):
        vectors = recommender.encoders.vector_column(news)
        yield news.select(NEWS_ROLES[:3]).append_column("vector", vectors)


def _user_vectors(recommender: Recommender, place: Place, column: ColumnMap) -> Iterator[pa.Table]:
    names = parse_columns(column_pairs(column), HISTORY_ROLES)
    roles = Roles(HISTORY_ROLES, (), names, by_position=behavior_columns)
    refuse_unused_columns(names, [(place, roles)])
    clicks = unknown = 0
    for rows in read_table_rows(place, roles):
        rows.insist()
        table = pa.table([ids_of(rows, "user_id"), _histories(rows)], list(HISTORY_ROLES))
        for some in _pieces(table):
            histories = [(each or [])[-HISTORY_LIMIT:] for each in some["history"].to_pylist()]
            clicks += sum(map(len, histories))
            unknown += sum(each not in recommender for history in histories for each in history)
            with warnings.catch_warnings(action="ignore"):  # Unknown ids are counted above.
                vectors = recommender.embed_histories(histories, some["user_id"].to_pylist())
            yield some.select(["user_id"]).append_column("vector", vector_column(vectors))
    finding = f"{unknown:,} of {clicks:,} clicks are on ids that the model has no article for"
    if 2 * unknown > clicks:
        raise InputError(f"{place}: {finding}.\nExport the run with the --dataset that has them.")
    if unknown:
        warn(f"{finding}, and are left out.")


def _holds_vectors(file: Location) -> bool:
    with file.open() as source:
        parquet = pq.ParquetFile(source)
        schema = parquet.schema_arrow
        if schema.names not in ([*NEWS_ROLES[:3], "vector"], ["user_id", "vector"]):
            return False
        if schema.metadata:
            return bool(schema.metadata == _MARK)
        # Older files of ours have no mark, but unlike other programs' they use no dictionary.
        return (
            pa.types.is_fixed_size_list(schema.field("vector").type)
            and not parquet.metadata.row_group(0).column(0).has_dictionary_page
        )


def _with_progress(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    rows = 0
    for piece in pieces:
        yield piece
        rows += len(piece)
        if len(piece) == _ROWS_AT_ONCE:
            note(f"Embedded {rows:,} rows")


def _pieces(table: pa.Table) -> Iterator[pa.Table]:
    return (table.slice(first, _ROWS_AT_ONCE) for first in range(0, table.num_rows, _ROWS_AT_ONCE))


def _histories(rows: Rows) -> pa.Array:
    column = rows["history"]
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType)
    if is_list and not pa.types.is_nested(column.type.value_type):
        clicks = Rows.of(rows.file, [], pa.table({"history": column.flatten()}), 1)
        offsets = np.append(0, np.cumsum(column.value_lengths().fill_null(0)))
        return pa.ListArray.from_arrays(offsets, ids_of(clicks, "history"))
    texts = names_of(rows, "history").to_pylist()
    return pa.array([split_ids(text or "") for text in texts], pa.list_(pa.string()))

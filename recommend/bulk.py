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
from bigfair.events.articles import listed_articles, read_articles
from bigfair.events.ids import ids_of
from bigfair.events.mind import behavior_columns
from bigfair.inputs.files import list_files
from bigfair.inputs.reader import read_table_rows, refuse_unused_columns
from bigfair.inputs.roles import Roles, parse_columns
from bigfair.inputs.rows import Rows, names_of, split_ids
from bigfair.recommend.encoders import fastest_device
from bigfair.recommend.options import EmbedOptions, RecommendOptions
from bigfair.recommend.recommender import Recommender
from bigfair.store.location import Location, Place
from bigfair.store.model import MODEL, ModelFolder, vector_column
from bigfair.store.ownership import replaceable_file
from bigfair.store.tables import write_stream

NEWS_ROLES = ("news_id", "title", "category", "abstract")
HISTORY_ROLES = ("user_id", "history")

_ROWS_AT_ONCE = 4_096
_MARK = {b"made_by": b"bigfair embed"}


def embed_table(model: ModelFolder, table: Place, options: EmbedOptions) -> int:
    file = file_for_vectors(options.out, table)
    vectors_of = news_vectors if options.news else user_vectors
    return write_vectors(
        vectors_of(Recommender(model, fastest_device()), table, options.column), file
    )


def recommender_with_news(model: ModelFolder, options: RecommendOptions) -> Recommender:
    if options.column and not options.news:
        raise InputError("--column names a column of --news. Give that table, or leave it out.")
    recommender = Recommender(model)
    if options.news:
        articles = listed_articles(options.news, options.column)
        recommender.remove_news(articles.unpublished)
        news = _with_warning(articles.table)
        ids, *fields, data = (
            news.select([*NEWS_ROLES, "published", "tags", "data"]).to_pydict().values()
        )
        fields.append([each and json.loads(each) for each in data])
        recommender.add_news(*(dict(zip(ids, each, strict=True)) for each in fields))
    return recommender


def read_news(place: Place, column: ColumnMap) -> pa.Table:
    return _with_warning(read_articles(place, column))


def _with_warning(news: pa.Table) -> pa.Table:
    if untitled := news["title"].to_pylist().count(""):
        warn(f"{untitled:,} of {len(news):,} articles have no title, so their vectors say nothing.")
    return news


def news_vectors(recommender: Recommender, place: Place, column: ColumnMap) -> Iterator[pa.Table]:
    for news in _pieces(read_news(place, column)):
        vectors = recommender.encoders.news(*(news[role].to_pylist() for role in NEWS_ROLES[1:]))
        yield news.select(NEWS_ROLES[:3]).append_column("vector", vector_column(vectors.numpy()))


def user_vectors(recommender: Recommender, place: Place, column: ColumnMap) -> Iterator[pa.Table]:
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


def file_for_vectors(out: Place, source: Place) -> Location:
    target = Location.of(out)
    if target.is_folder() or not target.name.lower().endswith(".parquet"):
        raise InputError(f"--out is {out}. Give the name of a file that ends in .parquet.")
    if MODEL.is_one(target.resolved().parent):
        raise InputError(f"--out is {out}, which is in a model's folder. Choose another.")
    inputs = [file.location for file in list_files(source)]
    return replaceable_file(target, "`embed`", _holds_vectors, inputs)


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


def write_vectors(batches: Iterable[pa.Table], out: Location) -> int:
    def with_progress() -> Iterator[pa.Table]:
        rows = 0
        for batch in batches:
            yield batch
            rows += len(batch)
            if len(batch) == _ROWS_AT_ONCE:
                note(f"Embedded {rows:,} rows")

    return write_stream(out, with_progress(), _MARK, use_dictionary=False)


def _pieces(table: pa.Table) -> Iterator[pa.Table]:
    return (table.slice(first, _ROWS_AT_ONCE) for first in range(0, table.num_rows, _ROWS_AT_ONCE))


def _histories(rows: Rows) -> pa.Array:
    lists, column = pa.list_(pa.string()), rows["history"]
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType)
    if is_list and not pa.types.is_nested(column.type.value_type):
        clicks = Rows.of(rows.file, [], pa.table({"history": column.flatten()}), 1)
        offsets = np.append(0, np.cumsum(column.value_lengths().fill_null(0)))
        return pa.ListArray.from_arrays(offsets, ids_of(clicks, "history"))
    return pa.array(
        [split_ids(text or "") for text in names_of(rows, "history").to_pylist()], lists
    )

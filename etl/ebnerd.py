"""`etl ebnerd`: EB-NeRD's folders or zips to a dataset."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged, latest
from bigfair.core.spark import scatter, table_of
from bigfair.etl.context import packed_segments, pages_of
from bigfair.etl.impression_logs import LOG_ROWS, SplitLog, build_from_logs
from bigfair.etl.job import etl_job
from bigfair.etl.options import EbnerdOptions
from bigfair.etl.stats import DatasetResult
from bigfair.events.articles import Articles, articles_of
from bigfair.events.ids import ids_of
from bigfair.events.times import times_of
from bigfair.inputs.files import NamedFile, find_files, list_files
from bigfair.inputs.reader import headers_of, pieces_of, read_rows
from bigfair.inputs.roles import Roles, refuse_absent
from bigfair.inputs.rows import MAX_CANDIDATES, TOO_MANY_CANDIDATES, Rows, flags_of
from bigfair.store.dataset import STAGING
from bigfair.store.location import Location

_ARTICLES = Roles(
    ("news_id", "title"),
    ("abstract", "category", "published"),
    {
        "news_id": ["article_id"],
        "abstract": ["subtitle"],
        "category": ["category_str"],
        "published": ["published_time"],
    },
)
_BEHAVIORS = Roles(
    ("impression_id", "user_id", "time", "article_ids_inview"),
    ("article_ids_clicked", "is_beyond_accuracy", "page"),
    {"time": ["impression_time"], "page": ["article_id"]},
)
_HISTORY = Roles(("user_id", "article_id_fixed"))
_HISTORIES = pa.schema([LOG_ROWS.field(n) for n in ("user_id", "history", "earlier_clicks")])

_FILES = ("behaviors.parquet", "history.parquet")
# Which folder of a whole download each split takes.
_FOLDERS = {"train": ("train",), "valid": ("validation",), "test": ("test", "validation")}


def build_ebnerd(options: EbnerdOptions) -> DatasetResult:
    given = options.articles
    with etl_job(options.out, options, [*options.sources.values(), given]) as job:
        roles = replace(_BEHAVIORS, segments=job.segments)
        logs, all_behaviors, news = {}, [], dict[str, Articles]()
        for split, source in options.sources.items():
            folder, staging = Location.of(source), job.location / STAGING / split
            files = find_files(folder, _FILES, staging, _FOLDERS[split])
            file = list_files(given)[0] if given else _articles_beside(folder, staging)
            if file.name not in news:
                news[file.name] = articles_of(file.name, read_rows(file, _ARTICLES), _ARTICLES)
                job.ledger.add_articles(news[file.name])
            all_behaviors.append(log := files[0])
            if (head := next(read_rows(log, _BEHAVIORS), None)) is None:
                raise InputError(f"{log.name} is empty. Check that the download is whole.")
            labelled, read = "article_ids_clicked" in head, partial(_read, split, roles, files)
            logs[split] = SplitLog(log.name, _digest(files), labelled, news[file.name], read)
        refuse_absent(job.segments, headers_of(all_behaviors, roles), "--segment")
        return build_from_logs(job, "ebnerd", logs)


def _articles_beside(source: Location, staging: Location) -> NamedFile:
    """In a download, articles.parquet lies beside the splits' folders."""
    if source.is_folder() and "behaviors.parquet" in source.names():
        source = source.parent
        if "articles.parquet" not in source.names():
            raise InputError(f"{source} has no articles.parquet. Give it with --articles.")
    return find_files(source, ["articles.parquet"], staging)[0]


def _digest(files: list[NamedFile]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.location.open() as source:
            while block := source.read(2**24):
                digest.update(block)
    return digest.hexdigest()[:12]


def _read(split: str, roles: Roles, files: list[NamedFile], spark: SparkSession) -> DataFrame:
    behaviors, history = files

    def read_behaviors(pieces: Iterator[range | None]) -> Iterator[pa.Table]:
        for piece in pieces:
            yield from map(partial(_impressions, split, roles), read_rows(behaviors, roles, piece))

    def read_histories(pieces: Iterator[range | None]) -> Iterator[pa.Table]:
        for piece in pieces:
            yield from map(_histories, read_rows(history, _HISTORY, piece))

    shown = scatter(spark, pieces_of(behaviors), read_behaviors, LOG_ROWS)
    histories = scatter(spark, pieces_of(history), read_histories, _HISTORIES).distinct()
    joined = shown.drop("history", "earlier_clicks").join(histories, "user_id", "left")
    return joined.fillna({"history": "", "earlier_clicks": 0})


def _lists(rows: Rows, role: str) -> Ragged:
    if not pa.types.is_nested(rows[role].type):
        raise InputError(f"{rows.file}: {role} holds no lists. Use EB-NeRD's file as it came.")
    return Ragged.from_arrow(rows[role].cast(pa.list_(pa.int64())))


def _spaced(words: pa.Array, lists: Ragged) -> pa.Array:
    return pc.binary_join(pa.ListArray.from_arrays(lists.to_arrow().offsets, words), " ")


def _histories(rows: Rows) -> pa.Table:
    """EB-NeRD's histories are oldest first, and end where its impressions begin."""
    clicks = _lists(rows, "article_id_fixed")
    kept = latest(clicks)
    history = _spaced(pa.array(kept.values).cast(pa.string()), kept)
    earlier_clicks = clicks.lengths - kept.lengths
    return pa.table([ids_of(rows, "user_id"), history, earlier_clicks], _HISTORIES.names)


def _impressions(split: str, roles: Roles, rows: Rows) -> pa.Table:
    shown, times = _lists(rows, "article_ids_inview"), times_of(rows, None)
    words = pa.array(shown.values).cast(pa.string())
    if labelled := "article_ids_clicked" in rows:
        clicks = _lists(rows, "article_ids_clicked")
        shown_pairs, clicked_pairs = ((each.rows << 32) + each.values for each in (shown, clicks))
        labels = pa.array(np.isin(shown_pairs, clicked_pairs).astype(np.int8)).cast(pa.string())
        words = pc.binary_join_element_wise(words, labels, "-")
        strays = clicks.where(~np.isin(clicked_pairs, shown_pairs)).lengths > 0
        rows = rows.reject(pa.array(strays), "a click on an article that was not in view")
    rows = rows.reject(times.is_null(), "no time")
    rows = rows.reject(pa.array(shown.lengths == 0), "no candidates")
    rows = rows.reject(pa.array(shown.lengths > MAX_CANDIDATES), TOO_MANY_CANDIDATES)
    places = pc.index_in(rows.lines, (rejected := rows.rejected())["line"])
    return table_of(
        LOG_ROWS,
        split=pa.repeat(split, len(rows)),
        file=pa.repeat(rows.file, len(rows)),
        line=rows.lines,
        source_row=rows.lines,
        impression_id=ids_of(rows, "impression_id"),
        user_id=ids_of(rows, "user_id"),
        time=times,
        candidates=_spaced(words, shown),
        labelled=pa.repeat(labelled, len(rows)),
        shown=pc.invert(flags_of(rows, "is_beyond_accuracy").fill_null(False)),
        reason=rows.reasons,
        content=rejected["content"].take(places),
        segments=packed_segments(rows, roles.segments),
        page=pages_of(rows),
    )

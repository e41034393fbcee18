"""`audit`: Spark lines predictions up with a dataset's impressions, then totals them as ours."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial, reduce

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.ragged import Array, Ragged
from bigfair.core.spark import keeping, map_tables, scatter, spark_session, spark_work
from bigfair.evaluate.audit.checks import rank_likeness, refuse_ranks
from bigfair.evaluate.audit.predictions import PREDICTED, ROLES, is_leaderboard, read_predictions
from bigfair.evaluate.buckets import Buckets
from bigfair.evaluate.job import TALLIES, add_up, tally
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.summary import Scored, summarize
from bigfair.inputs.files import NamedFile, list_files
from bigfair.inputs.roles import Roles, parse_columns, refuse_unmatched
from bigfair.inputs.tables import headers_of, pieces_of
from bigfair.store import Dataset, tables
from bigfair.store.location import Location

_KEYS = [tables.IMPRESSIONS.field(name) for name in ("impression_id", "user_id", "history_length")]
_SHOWN = pa.schema([*_KEYS, ("candidates", pa.binary()), ("labels", pa.binary())])
_MATCHED = pa.schema(
    [
        *_KEYS,
        ("labels", pa.binary()),
        ("scores", pa.binary()),
        ("fault", pa.string()),
        ("ranks", pa.int8()),
    ]
)


def audit_predictions(
    dataset_place: str,
    places: Sequence[str],
    split: str,
    columns: Sequence[str],
    cold_threshold: int | None,
    edges: str | None,
    master: str | None,
) -> Evaluation:
    dataset = Dataset.open(dataset_place)
    dataset.require_labels(split)
    threshold = dataset.manifest.cold_threshold if cold_threshold is None else cold_threshold
    buckets = Buckets.parse(threshold, edges)
    roles = Roles(ROLES, (), parse_columns(columns, ROLES), numeric=["score"])
    files = [list_files(place) for place in places]
    for some in files:
        next(read_predictions(some[0], roles, None), None)  # A wrong file need not wait for Spark.
    with_columns = (file for some in files for file in some if not is_leaderboard(file))
    refuse_unmatched(roles.given, headers_of(with_columns, roles))

    with spark_work(), ExitStack() as cleanup:
        spark = spark_session(master)
        shown, tallies = keeping(cleanup, _shown(spark, dataset, split)), []
        for number, (place, some) in enumerate(zip(places, files, strict=True)):
            matched = keeping(cleanup, _match(shown, _predicted(spark, some, roles)))
            _refuse_faults(place, f"the {split} split of {dataset.location}", matched)
            tallies.append(map_tables(matched, partial(_tally, number, buckets), TALLIES))
        rows = sum(part.impressions.rows for part in dataset.parts(split))
        totals, audience = add_up(reduce(DataFrame.union, tallies), [rows] * len(places), buckets)
    model = Scored(Location.of(places[-1]).name, dict(enumerate(totals, 1)))
    caveats = dataset.manifest.caveats
    return summarize([model], buckets, audience, str(dataset.location), split, caveats)


def _shown(spark: SparkSession, dataset: Dataset, split: str) -> DataFrame:
    root = dataset.location
    hashes = spark.sparkContext.broadcast(hash_text(dataset.read_news(["news_id"])["news_id"]))

    def read(files: Iterator[tables.DataFile]) -> Iterator[pa.Table]:
        for file in files:
            rows = tables.read_table(root, file, _SHOWN.names)
            news, labels = (Ragged.from_arrow(rows[name]) for name in ("candidates", "labels"))
            candidates = Ragged(hashes.value[news.values], news.lengths).to_bytes(np.uint64)
            yield pa.table([*rows.columns[:3], candidates, labels.to_bytes(np.int8)], _SHOWN)

    return scatter(spark, [part.impressions for part in dataset.parts(split)], read, _SHOWN)


def _predicted(spark: SparkSession, files: Sequence[NamedFile], roles: Roles) -> DataFrame:
    def read(work: Iterator[tuple[NamedFile, range | None]]) -> Iterator[pa.Table]:
        return (table for file, piece in work for table in read_predictions(file, roles, piece))

    return scatter(spark, [(f, piece) for f in files for piece in pieces_of(f)], read, PREDICTED)


def _match(shown: DataFrame, predicted: DataFrame) -> DataFrame:
    def joined(name: str) -> Column:
        return F.aggregate(f"parts.{name}", F.lit(b""), lambda whole, part: F.concat(whole, part))

    parts = predicted.groupBy("impression_id").agg(
        F.collect_list(F.struct("news", "scores")).alias("parts")
    )
    whole = parts.select(
        "impression_id",
        *(joined(n).alias(n) for n in ("news", "scores")),
        F.size("parts").alias("parts"),
    )
    copies = F.count("candidates").over(Window.partitionBy("impression_id"))
    both = shown.join(whole, "impression_id", "outer").withColumn("copies", copies)
    return map_tables(both, lambda batches: map(_line_up, batches), _MATCHED)


def _line_up(both: pa.Table) -> pa.Table:
    """Put each impression's scores in the order of its candidates, or say why that cannot be."""
    candidates, news = (Ragged.from_bytes(both[name], np.uint64) for name in ("candidates", "news"))
    scores = Ragged.from_bytes(both["scores"], np.float64)
    by_id, in_order = news.lengths > 0, news.lengths == 0
    comparable = by_id & (news.lengths == candidates.lengths)
    ours, theirs = (_by_news(each, comparable) for each in (candidates, news))
    differ = candidates.rows[ours][candidates.values[ours] != news.values[theirs]]
    lined_up = scores.values.copy()
    lined_up[scores.starts[candidates.rows[ours]] + candidates.places[ours]] = scores.values[
        scores.starts[news.rows[theirs]] + news.places[theirs]
    ]
    repeated = in_order & (both["parts"].fill_null(0).to_numpy() > 1)
    repeated |= (
        by_id
        & (news.lengths > candidates.lengths)
        & (news.lengths % candidates.lengths.clip(1) == 0)
    )
    faults = {
        "not in the split (extra)": candidates.lengths == 0,
        "missing": scores.lengths == 0,
        "with an id that the dataset uses more than once": both["copies"].to_numpy() > 1,
        "repeated": repeated,
        "with a wrong number of candidates": scores.lengths != candidates.lengths,
        "with articles other than those shown": np.isin(np.arange(len(both)), differ),
    }
    columns = {name: both[name] for name in _MATCHED.names[:4]}
    columns["scores"] = Ragged(lined_up, scores.lengths).to_bytes(np.float64)
    columns["fault"] = np.select(list(faults.values()), list(faults), "")
    return pa.table(columns | {"ranks": rank_likeness(scores)})


def _by_news(lists: Ragged, wanted_rows: Array) -> Array:
    """The places of the wanted rows' values, sorted within each row."""
    places = np.flatnonzero(wanted_rows[lists.rows])
    return places[np.lexsort((lists.values[places], lists.rows[places]))]


def _refuse_faults(place: str, split: str, matched: DataFrame) -> None:
    figures = [F.count("*"), F.min("impression_id"), F.sum("ranks")]
    found = {fault: rest for fault, *rest in matched.groupBy("fault").agg(*figures).collect()}
    sound = found.pop("", None)
    if found or not sound:
        listed = "".join(
            f"  {count:,} × impression {fault}, such as {example}\n"
            for fault, (count, example, *_) in sorted(found.items())
        )
        raise InputError(
            f"{place} does not match {split}:\n{listed}"
            "Predict every candidate of every impression once, and check --split."
        )
    refuse_ranks(place, sound[2])


def _tally(number: int, buckets: Buckets, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    def with_lists(matched: pa.Table) -> pa.Table:
        labels = Ragged.from_bytes(matched["labels"], np.int8).to_arrow()
        scores = Ragged.from_bytes(matched["scores"], np.float64).to_arrow()
        return pa.table([*matched.columns[:3], labels, scores], _MATCHED.names[:5])

    return tally(((number, with_lists(batch)) for batch in batches), buckets)

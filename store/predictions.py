"""What `predict` writes from a checkpoint's scores.

- Flat scores: one table with a row for each candidate, as `audit --scores` reads it.
- The leaderboard file of MIND and EB-NeRD: a zip with a line of ranks for each row of a log.
"""

import io
import zipfile
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.core.position import UNKNOWN_POSITION
from bigfair.core.ragged import Array, Ragged
from bigfair.store import tables
from bigfair.store.dataset import Dataset
from bigfair.store.forgotten import Forgotten, without_forgotten
from bigfair.store.location import Location, Place
from bigfair.store.ownership import replaceable_file
from bigfair.store.scores import RowGroup, RowGroupIndex, ScoreTable, row_groups

_PARQUET_MARK = {b"written_by": b"bigfair predict", b"format_version": b"1"}

_IMPRESSIONS_AT_ONCE = 20_000
_ZIP_MARK = b"bigfair predict"


def file_for_flat_scores(out: Place) -> Location:
    return replaceable_file(out, "`predict`", _is_our_parquet)


def _is_our_parquet(file: Location) -> bool:
    with file.open() as source:
        return bool(pq.ParquetFile(source).schema_arrow.metadata == _PARQUET_MARK)


def write_flat_scores(scores: ScoreTable, dataset: Dataset, split: str, out: Location) -> int:
    """Returns the number of rows. The file appears only once it is whole."""
    groups = row_groups(dataset.location, dataset.parts(split))
    forgotten = [Forgotten.read(folder) for folder in (dataset.location, scores.run_folder)]
    return tables.write_stream(
        out, _Flattener(dataset, groups, forgotten).tables(scores), _PARQUET_MARK
    )


class _Flattener:
    def __init__(
        self, dataset: Dataset, groups: list[RowGroup], forgotten: list[Forgotten]
    ) -> None:
        self._news_ids = dataset.read_news(["news_id"])["news_id"].combine_chunks()
        self._segments = dataset.manifest.segments
        self._index = RowGroupIndex(groups, forgotten)
        self._has_positions = any(group.part.positions for group in groups)
        self._has_repeated_news = any(map(_repeats_an_article, groups))
        ids = pa.concat_tables(group.read(["impression_id"]) for group in groups)
        distinct, counts = pc.value_counts(ids["impression_id"]).flatten()
        self._repeated_ids = distinct.filter(pc.greater(counts, 1))
        self._uses: Counter[str] = Counter()
        if len(self._repeated_ids):
            note(
                f"{len(self._repeated_ids):,} ids stand for several impressions each. "
                f"They are numbered, as in {self._repeated_ids[0]}#1."
            )

    def tables(self, scores: ScoreTable) -> Iterator[pa.Table]:
        for file in scores.files():
            for piece in self._index.split_up(scores.read_file(file), scores.location):
                yield self._flat(*piece)

    def _flat(self, group: RowGroup, rows: Array, scored: pa.Table) -> pa.Table:
        shown = group.read(["time", "candidates"]).take(rows)
        news, labels = Ragged.from_arrow(shown["candidates"]), pc.list_flatten(scored["labels"])
        columns = {
            "impression_id": self._unique(scored["impression_id"].combine_chunks()).take(news.rows),
            "user_id": scored["user_id"].take(news.rows),
            "news_id": self._news_ids.take(news.values),
            "time": shown["time"].take(news.rows),
            "score": pc.list_flatten(scored["scores"]),
            "clicked": labels if len(labels) else pa.nulls(len(news.values), pa.int8()),
            "history_length": scored["history_length"].take(news.rows),
        }
        if self._has_positions:
            stored = group.positions()
            positions = (
                np.zeros(len(news.values), np.int16) if stored is None else stored.take(rows).values
            )
            columns["position"] = pa.array(positions, mask=positions == UNKNOWN_POSITION)
        elif self._has_repeated_news:
            columns["position"] = pa.array(news.places + 1)
        values = group.segments(self._segments)
        for name in self._segments:
            columns.setdefault(name, values[name].take(rows[news.rows]))
        return pa.table(columns)

    def _unique(self, ids: pa.Array) -> pa.Array:
        is_repeated = pc.is_in(ids, self._repeated_ids)
        numbered = []
        for each in ids.filter(is_repeated).to_pylist():
            self._uses[each] += 1
            numbered.append(f"{each}#{self._uses[each]}")
        return pc.replace_with_mask(ids, is_repeated, pa.array(numbered, pa.string()))


def _repeats_an_article(group: RowGroup) -> bool:
    news = Ragged.from_arrow(group.read(["candidates"])["candidates"])
    pairs = np.sort((news.rows << 32) + news.values)
    return bool((pairs[1:] == pairs[:-1]).any())


def file_for_leaderboard(out: Place) -> Location:
    return replaceable_file(out, "`predict`", _is_our_zip)


def _is_our_zip(file: Location) -> bool:
    with file.open() as source, zipfile.ZipFile(source) as archive:
        [member] = archive.infolist()
        # Release 4d18641 left no mark. Its member has no date, unlike one zipped from a file.
        undated = member.filename == "prediction.txt" and member.date_time[0] == 1980
        return archive.comment == _ZIP_MARK or (
            undated and member.compress_type == zipfile.ZIP_DEFLATED
        )


def require_every_row(dataset: Dataset, split: str) -> None:
    """A benchmark's scorer pairs the lines with its own rows, so none may be missing."""
    manifest = dataset.manifest
    log = manifest.logs.get(split)
    # Datasets that record no logs still show gaps. Event logs have no order of rows to keep.
    if not log and (split != "test" or manifest.ingestion or not dataset.parts(split)):
        return
    files = [part.impressions for part in dataset.parts(split)]
    kept = [tables.read_table(dataset.location, file, ["source_row"])[0] for file in files]
    numbers = np.concatenate([column.to_numpy() for column in kept])
    rows = log.rows if log else _rows_of_unrecorded_log(dataset, int(numbers.max()))
    odd = np.flatnonzero(np.bincount(numbers - 1, minlength=rows) != 1) + 1
    if not len(odd):
        return
    cause = f"Row {odd[0]:,} was malformed, or is a duplicate."
    if any(part.forgotten_impressions for part in dataset.parts(split)):
        cause = "Some of its readers were forgotten."
    elif log and (rejected := _first_rejected(dataset, log.name)):
        cause = f"Line {rejected['line']:,} has {rejected['reason']}: {rejected['content']!r:.120}"
    raise InputError(
        f"the {split} split of {dataset.location} has {len(numbers):,} impressions for the {rows:,} rows of "
        f"{log.name if log else 'its log'}, and a leaderboard needs a line for each.\n{cause}\n"
        "Mend the log, build a dataset from it with another --out, and give that as --dataset."
    )


def _rows_of_unrecorded_log(dataset: Dataset, last_kept: int) -> int:
    """A malformed last row leaves no gap, but lies among the rejected ones under the next line."""
    lines = dataset.rejected().to_table(["line"])["line"].to_pylist()
    return last_kept + 1 if last_kept + 1 in lines else last_kept


def _first_rejected(dataset: Dataset, log: str) -> dict[str, object] | None:
    for file in dataset.manifest.rejected_files:
        rejected = tables.read_table(dataset.location, file).filter(pc.field("file") == log)
        if rejected.num_rows:
            return dict(rejected.slice(0, 1).to_pylist()[0])
    return None


def write_leaderboard(scores: ScoreTable, dataset: Dataset, out: Location) -> int:
    """In the order of the source. Of tied candidates, the one shown first ranks first."""
    scored = without_forgotten(scores.read(), [Forgotten.read(dataset.location)])
    scored = scored.select(["source_row", "impression_id", "scores"])
    if pc.any(pc.match_substring_regex(scored["impression_id"], r"[\r\n]")).as_py():
        raise InputError("an impression id holds a line break, which this format cannot carry.")
    scored = scored.sort_by([("source_row", "ascending"), ("impression_id", "ascending")])
    is_ebnerd = dataset.manifest.settings.get("source") == "ebnerd"
    name, packed = "predictions.txt" if is_ebnerd else "prediction.txt", io.BytesIO()
    with (
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(name, "w", force_zip64=len(scored) > 5_000_000) as text,
    ):
        archive.comment = _ZIP_MARK
        for batch in scored.to_batches(_IMPRESSIONS_AT_ONCE):
            text.write("".join(_lines(batch).to_pylist()).encode())
    out.write(packed.getvalue())
    return len(scored)


def _lines(scored: pa.RecordBatch) -> pa.Array:
    scores = Ragged.from_arrow(scored["scores"])
    ranks = np.empty(len(scores.values), np.int32)
    ranks[np.lexsort((-scores.values, scores.rows))] = scores.places + 1
    listed = pc.binary_join(
        Ragged(ranks, scores.lengths).to_arrow().cast(pa.list_(pa.string())), ","
    )
    return pc.binary_join_element_wise(scored["impression_id"], " [", listed, "]\n", "")

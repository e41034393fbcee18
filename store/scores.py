"""A checkpoint's scores for a split, the way back to their impressions, and what `predict` writes.

Scores are Parquet files that need no dataset to be evaluated. `predict` makes of them either flat
scores, with a row for each candidate, or the zip of ranks that MIND's and EB-NeRD's leaderboards take.
"""

import io
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.metrics import (
    HEAVY_AND_COLD,
    UNIT,
    UNKNOWN_POSITION,
    PositionEffect,
    impression_metrics,
    is_cold,
    weighted_metrics,
)
from bigfair.core.ragged import Array, Ragged
from bigfair.store import tables
from bigfair.store.dataset import Dataset
from bigfair.store.documents import Document
from bigfair.store.forgotten import Forgotten, without_forgotten
from bigfair.store.location import Location, Place
from bigfair.store.manifest import Part
from bigfair.store.ownership import replaceable_file

SCORE_INDEX = "scores.json"
# One more column, where the effect of position is known: each candidate's chance of a look.
LOOKS = pa.field("looks", pa.list_(pa.float32()))

_KEY = ["source_row", "impression_id", "user_id"]
_READ_AT_ONCE = 8
_IMPRESSIONS_AT_ONCE = 20_000
_PARQUET_MARK = {b"written_by": b"bigfair predict", b"format_version": b"1"}
_ZIP_MARK = b"bigfair predict"

Item = TypeVar("Item")


class ScoreIndex(Document):
    files: list[tables.DataFile]


@dataclass(frozen=True)
class ScoreTable:
    location: Location

    @property
    def run_folder(self) -> Location:
        return self.location.parent.parent.parent

    def is_complete(self) -> bool:
        return (self.location / SCORE_INDEX).has_content()

    def forget_if_damaged(self) -> None:
        """Remove a damaged table's index, so that it is scored again."""
        if not self.is_complete():
            return
        index = ScoreIndex.read_if_whole(self.location / SCORE_INDEX)
        if not index or not all(tables.is_intact(self.location / f.path) for f in index.files):
            warn(f"{self.location} is damaged, so it is scored again.")
            (self.location / SCORE_INDEX).remove()

    def files(self) -> list[tables.DataFile]:
        return ScoreIndex.read(self.location / SCORE_INDEX).files

    def add(self, scores: pa.Table, schema: pa.Schema = tables.SCORES) -> tables.DataFile:
        """Write one file. It counts only once `complete` names it."""
        schema = schema.append(LOOKS) if LOOKS.name in scores.column_names else schema
        return tables.write_table(self.location, "parts", scores.cast(schema))

    def complete(self, files: list[tables.DataFile], impressions: int | None) -> None:
        """`impressions` is how many the files must hold, if that is known."""
        scored = sum(file.rows for file in files)
        if impressions not in (None, scored):
            raise BigfairError(
                f"{self.location}: scored {scored:,} of {impressions:,} impressions."
            )
        ScoreIndex(files=files).write(self.location / SCORE_INDEX)

    def read_file(self, file: tables.DataFile) -> pa.Table:
        return tables.read_table(self.location, file)

    def read(self) -> pa.Table:
        return pa.concat_tables(map(self.read_file, self.files()))

    def aucs(self, cold_threshold: int) -> dict[str, float | None]:
        """Overall, heavy and cold, with no intervals."""
        scored = map(self.read_file, self.files())
        return aucs_of(np.sum([auc_sums(each, cold_threshold) for each in scored], 0))


def auc_sums(scored: pa.Table, cold_threshold: int) -> Array:
    """For each of `HEAVY_AND_COLD`, the impressions' weight and their weighted AUC, both in `UNIT`."""
    if scored["labels"].null_count:
        return np.zeros((len(HEAVY_AND_COLD), 2), np.int64)
    labels, scores = (Ragged.from_arrow(scored[name]) for name in ("labels", "scores"))
    if LOOKS.name in scored.column_names:
        looks = Ragged.from_arrow(scored[LOOKS.name]).values.astype(float)
        metrics, weights = weighted_metrics(labels, scores.values, looks)
    else:
        metrics = impression_metrics(labels, scores.values)
        metrics, weights = np.nan_to_num(metrics), ~np.isnan(metrics[:, 0])
    units = np.rint(np.column_stack([weights, metrics[:, 0]]) * UNIT).astype(np.int64)
    cold = is_cold(scored["history_length"].to_numpy(), cold_threshold)
    return np.array([units[cold == number].sum(0) for number in range(len(HEAVY_AND_COLD))])


def aucs_of(sums: Array) -> dict[str, float | None]:
    """An estimate that allows for position is noisy, and can stray beyond 0 or 1."""
    heavy, cold = sums
    return {
        name: int(auc) / int(weight) if weight > 0 else None
        for name, (weight, auc) in {"overall": heavy + cold, "heavy": heavy, "cold": cold}.items()
    }


@dataclass(frozen=True)
class RowGroup:
    """Some impressions of a part: the unit in which a split is scored and evaluated."""

    root: Location
    part: Part
    number: int
    rows: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        return tables.read_group(self.root, self.part.impressions, self.number, columns)

    def segments(self, names: Sequence[str]) -> pa.Table:
        """Null for a day from before the segment was added."""
        stored = pa.table({"": pa.nulls(self.rows)})
        if self.part.segments and names:
            stored = tables.read_group(self.root, self.part.segments, self.number)
        return tables.conformed(stored, pa.schema(dict.fromkeys(names, pa.string())))

    def pages(self) -> pa.ChunkedArray | None:
        """The id of the article being read, and null on any other page. None if the log lacked it."""
        if not self.part.pages:
            return None
        return tables.read_group(self.root, self.part.pages, self.number)["page"]

    def positions(self) -> Ragged | None:
        """Each candidate's, from 1, and 0 where it is not known. None if the part has none."""
        if not self.part.positions:
            return None
        stored = tables.read_group(self.root, self.part.positions, self.number, ["positions"])
        return Ragged.from_arrow(stored["positions"])

    def looks(self, effect: PositionEffect) -> Ragged:
        """Each candidate's chance of being looked at."""
        if positions := self.positions():
            return Ragged(effect.at(positions.values), positions.lengths)
        shown = Ragged.from_arrow(self.read(["candidates"])["candidates"])
        return Ragged(np.ones(len(shown.values)), shown.lengths)


def row_groups(root: Location, parts: Sequence[Part]) -> list[RowGroup]:
    return [
        RowGroup(root, part, number, rows)
        for part in parts
        for number, rows in enumerate(part.impressions.group_sizes())
    ]


def evenly_spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]


class RowGroupIndex:
    """Finds the row groups that a file of scores is for.

    The file holds whole groups, each in the dataset's order, so a group's first row identifies it.
    It skips readers who were erased from either the dataset or the run.
    """

    def __init__(
        self,
        groups: Sequence[RowGroup],
        forgotten: Sequence[Forgotten] = (),
        only_heavy: bool = False,  # as for the scores of a what-if curve
    ) -> None:
        self.forgotten, self._only_heavy = forgotten, only_heavy
        with ThreadPoolExecutor(_READ_AT_ONCE) as threads:
            keys = threads.map(lambda group: _first_key(self._kept(group)), groups)
            self._by_first_row = dict(zip(keys, groups, strict=True))

    def split_up(
        self, scored: pa.Table, name: object
    ) -> Iterator[tuple[RowGroup, Array, pa.Table]]:
        """Each row group, the numbers of its rows that count, and their scores."""
        rest = without_forgotten(scored, self.forgotten)
        while len(rest):
            group = self._by_first_row.get(_first_key(rest))
            kept = self._kept(group) if group else rest
            own = rest[: len(kept)]
            rest = rest[len(kept) :]
            if not group or not own["source_row"].equals(kept["source_row"]):
                raise InputError(
                    f"{name} holds scores of other impressions than the dataset's.\n"
                    "Remove that folder, and run `bigfair score` again."
                )
            yield group, kept["row"].to_numpy(), own

    def _kept(self, group: RowGroup) -> pa.Table:
        numbered = group.read([*_KEY, "cold"]).append_column("row", pa.array(np.arange(group.rows)))
        if self._only_heavy:
            numbered = numbered.filter(~pc.field("cold"))
        return without_forgotten(numbered, self.forgotten)


def _first_key(table: pa.Table) -> tuple[object, ...]:
    return tuple(cell for name in _KEY for cell in table[name][:1].to_pylist())


def file_for_flat_scores(out: Place) -> Location:
    return replaceable_file(out, "`predict`", _is_our_parquet)


def _is_our_parquet(file: Location) -> bool:
    with file.open() as source:
        return bool(pq.ParquetFile(source).schema_arrow.metadata == _PARQUET_MARK)


def write_flat_scores(scores: ScoreTable, dataset: Dataset, split: str, out: Location) -> int:
    """Returns the number of rows. The file appears only once it is whole."""
    return tables.write_stream(out, _flat_scores(scores, dataset, split), _PARQUET_MARK)


def _flat_scores(scores: ScoreTable, dataset: Dataset, split: str) -> Iterator[pa.Table]:
    groups = row_groups(dataset.location, dataset.parts(split))
    forgotten = [Forgotten.read(folder) for folder in (dataset.location, scores.run_folder)]
    index = RowGroupIndex(groups, forgotten)
    made_unique = _numbering_of_repeated_ids(groups)
    news_ids = dataset.read_news(["news_id"])["news_id"].combine_chunks()
    has_positions = any(group.part.positions for group in groups)
    has_repeated_news = any(map(_repeats_an_article, groups))
    for file in scores.files():
        for group, rows, scored in index.split_up(scores.read_file(file), scores.location):
            shown = group.read(["time", "candidates"]).take(rows)
            news, labels = Ragged.from_arrow(shown["candidates"]), pc.list_flatten(scored["labels"])
            columns = {
                "impression_id": made_unique(scored["impression_id"]).take(news.rows),
                "user_id": scored["user_id"].take(news.rows),
                "news_id": news_ids.take(news.values),
                "time": shown["time"].take(news.rows),
                "score": pc.list_flatten(scored["scores"]),
                "clicked": labels if len(labels) else pa.nulls(len(news.values), pa.int8()),
                "history_length": scored["history_length"].take(news.rows),
            }
            if has_positions:
                stored = group.positions()
                known = stored.take(rows).values if stored else np.zeros(len(news.rows), np.int16)
                columns["position"] = pa.array(known, mask=known == UNKNOWN_POSITION)
            elif has_repeated_news:
                columns["position"] = pa.array(news.places + 1)
            segments = group.segments(dataset.manifest.segments)
            for name in dataset.manifest.segments:
                columns.setdefault(name, segments[name].take(rows[news.rows]))
            yield pa.table(columns)


def _numbering_of_repeated_ids(groups: list[RowGroup]) -> Callable[[pa.ChunkedArray], pa.Array]:
    every = pa.concat_tables(group.read(["impression_id"]) for group in groups)
    distinct, counts = pc.value_counts(every["impression_id"]).flatten()
    repeated = distinct.filter(pc.greater(counts, 1))
    uses = Counter[str]()
    if len(repeated):
        note(
            f"{len(repeated):,} ids stand for several impressions each. "
            f"They are numbered, as in {repeated[0]}#1."
        )

    def made_unique(ids: pa.ChunkedArray) -> pa.Array:
        ids = ids.combine_chunks()
        is_repeated, numbered = pc.is_in(ids, repeated), []
        for each in ids.filter(is_repeated).to_pylist():
            uses[each] += 1
            numbered.append(f"{each}#{uses[each]}")
        return pc.replace_with_mask(ids, is_repeated, pa.array(numbered, pa.string()))

    return made_unique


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
    rows = log.rows if log else int(numbers.max())
    if not log and rows + 1 in dataset.rejected().to_table(["line"])["line"].to_pylist():
        rows += 1  # A malformed last row leaves no gap.
    odd = np.flatnonzero(np.bincount(numbers - 1, minlength=rows) != 1) + 1
    if not len(odd):
        return
    cause = f"Row {odd[0]:,} was malformed, or is a duplicate."
    if any(part.forgotten_impressions for part in dataset.parts(split)):
        cause = "Some of its readers were forgotten."
    elif log and manifest.rejected_files:
        read = (tables.read_table(dataset.location, file) for file in manifest.rejected_files)
        of_the_log = (table.filter(pc.field("file") == log.name)[:1] for table in read)
        if row := next((row for table in of_the_log for row in table.to_pylist()), None):
            cause = f"Line {row['line']:,} has {row['reason']}: {row['content']!r:.120}"
    raise InputError(
        f"the {split} split of {dataset.location} has {len(numbers):,} impressions for the {rows:,} rows of "
        f"{log.name if log else 'its log'}, and a leaderboard needs a line for each.\n{cause}\n"
        "Mend the log, build a dataset from it with another --out, and give that as --dataset."
    )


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

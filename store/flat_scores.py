"""A checkpoint's scores as one table with a row for each candidate, as `audit --scores` reads it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigfair.core.console import note
from bigfair.core.position import UNKNOWN_POSITION
from bigfair.core.ragged import Array, Ragged
from bigfair.store.dataset import Dataset
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location, Place
from bigfair.store.ownership import replaceable_file
from bigfair.store.row_groups import RowGroup, RowGroupIndex, row_groups
from bigfair.store.scores import ScoreTable
from bigfair.store.tables import write_stream

_MARK = {b"written_by": b"bigfair predict", b"format_version": b"1"}


def file_for_flat_scores(out: Place) -> Location:
    return replaceable_file(out, "`predict`", _is_as_written)


def _is_as_written(file: Location) -> bool:
    with file.open() as source:
        return bool(pq.ParquetFile(source).schema_arrow.metadata == _MARK)


def write_flat_scores(scores: ScoreTable, dataset: Dataset, split: str, out: Location) -> int:
    """Returns the number of rows. The file appears only once it is whole."""
    groups = row_groups(dataset.location, dataset.parts(split))
    forgotten = [Forgotten.read(folder) for folder in (dataset.location, scores.run_folder)]
    return write_stream(out, _Flattener(dataset, groups, forgotten).tables(scores), _MARK)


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

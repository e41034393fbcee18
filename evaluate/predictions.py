"""Anyone's predictions for a dataset's split, lined up with its impressions.

They come as MIND's leaderboard files, or as tables with a row for each candidate.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.ragged import Array, Ragged, starts_of_runs
from bigfair.evaluate.dataset import IDENTIFIED
from bigfair.evaluate.plan import SHOWN, ScoredBatch
from bigfair.events.ids import ids_of
from bigfair.inputs.files import (
    JSON_ARRAY,
    JSON_LINES,
    PARQUET,
    TEXT,
    NamedFile,
    list_files,
    zipped_lines,
)
from bigfair.inputs.reader import headers_of, pieces_of, read_rows
from bigfair.inputs.roles import Roles, parse_columns, refuse_unmatched
from bigfair.inputs.rows import Rows, floats_of

ROLES = ("impression_id", "news_id", "score")

# Neighbouring rows of one impression, with hashed news ids. A leaderboard's line has no news ids.
PREDICTED = pa.schema(
    {"impression_id": pa.string(), "predicted_news": pa.binary(), "scores": pa.binary()}
)
MATCHED = pa.schema(
    [*IDENTIFIED, ("scores", pa.binary()), ("fault", pa.string()), ("ranks", pa.int8())]
)

_SOUND = ""  # as a fault
_LINE = r"^\s*(?P<id>\S.*?)\s*\[(?P<ranks>[^\[\]]*)\]\s*$"
_RANKS = r"^\d{1,9}(,\d{1,9})*$"
_LINES_AT_ONCE = 10_000
_BYTES_OF_AN_IMPRESSION = 2_000  # generously, as text with a row for each candidate


@dataclass(frozen=True)
class PredictionFiles:
    """The files that hold one checkpoint's predictions."""

    place: str
    files: Sequence[NamedFile]
    roles: Roles

    def pieces(self) -> Sequence[tuple[NamedFile, range | None]]:
        return [(file, piece) for file in self.files for piece in pieces_of(file)]

    def read(self, pieces: Iterable[tuple[NamedFile, range | None]]) -> Iterator[pa.Table]:
        """`PREDICTED` rows."""
        return (table for piece in pieces for table in self._read(*piece))

    def _read(self, file: NamedFile, piece: range | None) -> Iterator[pa.Table]:
        if not _is_leaderboard(file):
            yield from map(_from_table, filter(len, read_rows(file, self.roles, piece)))
            return
        text = zipped_lines(file, "prediction") if file.suffix == ".zip" else file.lines()
        lines = ((number, line.strip()) for number, line in enumerate(text, 1) if line.strip())
        while batch := list(itertools.islice(lines, _LINES_AT_ONCE)):
            yield _from_leaderboard(file.name, batch)

    def cost(self, impressions: int) -> int:
        """As a number of stored scores' impressions. Matching needs them all in memory at once."""
        return 4 * max(
            impressions, sum(file.size for file in self.files) // _BYTES_OF_AN_IMPRESSION
        )

    def refuse_faults(self, split: str, faults: Iterable[Sequence[Any]]) -> None:
        """Each has a `MATCHED` fault, how many impressions have it, one of those, and their ranks."""
        found = {name: figures for name, *figures in faults}
        sound = found.pop(_SOUND, None)
        if found or not sound:
            listed = "".join(
                f"  {impressions:,} × impression {name}, such as {example}\n"
                for name, (impressions, example, _) in sorted(found.items())
            )
            raise InputError(
                f"{self.place} does not match {split}:\n{listed}"
                "Predict every candidate of every impression once, and check --split."
            )
        refuse_ranks(self.place, sound[-1])


def open_predictions(places: Sequence[str], columns: Sequence[str]) -> list[PredictionFiles]:
    """Looks at the start of each, so that a wrong file need not wait for Spark."""
    roles = Roles(ROLES, (), parse_columns(columns, ROLES), numeric=["score"])
    opened = [PredictionFiles(place, list_files(place), roles) for place in places]
    for each in opened:
        next(each.read([(each.files[0], None)]), None)
    with_columns = (file for each in opened for file in each.files if not _is_leaderboard(file))
    refuse_unmatched(roles.given, headers_of(with_columns, roles))
    return opened


def _is_leaderboard(file: NamedFile) -> bool:
    if file.suffix == ".zip":
        members, typed = file.members(), (PARQUET, JSON_LINES, JSON_ARRAY)
        tables = (each.suffix in (".csv", ".tsv") or each.format in typed for each in members)
        return any(each.suffix == ".txt" for each in members) or not any(tables)
    if file.suffix not in (".txt", "") or file.format != TEXT:
        return False
    return any(re.match(_LINE, line) for line in itertools.islice(file.lines(), 20))


def _from_table(rows: Rows) -> pa.Table:
    impressions, news = ids_of(rows, "impression_id"), ids_of(rows, "news_id")
    rows = rows.reject(pc.or_(impressions.is_null(), news.is_null()), "no impression id or news id")
    scores = checked_scores(rows)
    starts = np.flatnonzero(starts_of_runs(impressions))
    sizes = np.diff(starts, append=len(rows))
    named = Ragged(hash_text(news), sizes).to_bytes(np.uint64)
    scored = Ragged(scores.to_numpy(), sizes).to_bytes(np.float64)
    return pa.table([impressions.take(starts), named, scored], PREDICTED)


def _from_leaderboard(file: str, lines: list[tuple[int, str]]) -> pa.Table:
    def refuse(sound: pa.Array, cause: str) -> None:
        if (place := pc.index(sound, False).as_py()) >= 0:
            raise InputError(
                f"{file}, line {lines[place][0]}: {cause}: {lines[place][1][:80]!r}\nA line is an "
                "impression's id and each candidate's rank, 1 being the best: 17 [2,1,3]. For "
                "scores, give a table of impression_id, news_id, score."
            )

    parts = pc.extract_regex(pa.array([line for _, line in lines]), _LINE)
    refuse(parts.is_valid(), "not a leaderboard line")
    lists = pc.replace_substring_regex(
        pc.utf8_trim_whitespace(parts.field("ranks")), r"\s*,\s*|\s+", ","
    )
    refuse(pc.match_substring_regex(lists, _RANKS), "scores or NaN in the place of ranks")
    ranks = Ragged.from_arrow(pc.split_pattern(lists, ",").cast(pa.list_(pa.int64())))
    refuse(pa.array(_are_ranks(ranks)), "ranks that are not 1 to n, once each")
    scores = Ragged(-ranks.values, ranks.lengths).to_bytes(np.float64)
    return pa.table([parts.field("id"), pa.nulls(len(lines), pa.binary()), scores], PREDICTED)


def line_up(both: pa.Table, news_hashes: Array) -> pa.Table:
    """Put each impression's scores in the order of its candidates, or say why that cannot be.

    `both` is an outer join of `IDENTIFIED` and `PREDICTED`, with the `copies` of an id in the first
    and its `parts` in the second.
    """
    indexes = Ragged.from_bytes(both["news"], np.int32)
    candidates = Ragged(news_hashes[indexes.values], indexes.lengths)
    news = Ragged.from_bytes(both["predicted_news"], np.uint64)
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
    copies = both["copies"].fill_null(0).to_numpy()
    faults = {
        "not in the split (extra)": candidates.lengths == 0,
        "missing": scores.lengths == 0,
        "with an id that the dataset uses more than once": copies > 1,
        "repeated": repeated,
        "with a wrong number of candidates": scores.lengths != candidates.lengths,
        "with articles other than those shown": np.isin(np.arange(len(both)), differ),
    }
    columns = {name: both[name] for name in IDENTIFIED.names}
    columns["scores"] = Ragged(lined_up, scores.lengths).to_bytes(np.float64)
    columns["fault"] = np.select(list(faults.values()), list(faults), _SOUND)
    return pa.table(columns | {"ranks": rank_likeness(scores)})


def _by_news(lists: Ragged, wanted_rows: Array) -> Array:
    """The places of the wanted rows' values, sorted within each row."""
    places = np.flatnonzero(wanted_rows[lists.rows])
    return places[np.lexsort((lists.values[places], lists.rows[places]))]


def batch_of(source: int, matched: pa.Table) -> ScoredBatch:
    scores = Ragged.from_bytes(matched["scores"], np.float64)
    return ScoredBatch(source, matched.select(SHOWN.names), scores.values)


def checked_scores(rows: Rows) -> pa.Array:
    """It refuses rows of which any is rejected, for its score or for an earlier reason."""
    scores = floats_of(rows, "score")
    rows = rows.reject(
        pc.is_null(scores, nan_is_null=True), "a score that is NaN, empty or no number"
    )
    for first in rows.rejected().slice(0, 1).to_pylist():
        raise InputError(
            f"{rows.file}, line {first['line']}: {first['reason']}: {first['content'][:120]!r}\n"
            "Mend such rows. Leaving them out would change the metrics of their impressions."
        )
    return scores


def _are_ranks(scores: Ragged) -> Array:
    """Whether each row holds just the whole numbers from 1 up, once each."""
    ordered = scores.values[np.lexsort((scores.values, scores.rows))]
    ranks: Array = scores.where(ordered != scores.places + 1).lengths == 0
    return ranks


def rank_likeness(scores: Ragged) -> Array:
    """For each row: 1 if it looks like ranks, -1 if it does not, 0 if it is too short to tell."""
    long_enough = scores.lengths > 2
    halves = 2 * scores.values
    if 2 * np.count_nonzero(np.floor(halves) != halves) > len(halves):
        return np.where(long_enough, -1, 0)
    ordered = scores.values[np.lexsort((scores.values, scores.rows))]
    begins_tie = starts_of_runs(pa.array(ordered), pa.array(scores.rows))
    tie = np.cumsum(begins_tie) - 1
    first = scores.places[begins_tie][tie]
    last = first + np.bincount(tie)[tie] - 1
    distinct = scores.where(begins_tie).lengths

    def counts_like(places: Array) -> Array:
        from_0, from_1 = (scores.where(ordered != places + best).lengths == 0 for best in (0, 1))
        either: Array = from_0 | from_1
        return either

    # Tied ranks share their lowest, highest or mean place, or leave no gap, as ratings do too.
    shared = counts_like(first) | counts_like(last) | counts_like((first + last) / 2)
    dense = counts_like(tie - tie[scores.starts[scores.rows]]) & (4 * distinct > 3 * scores.lengths)
    return np.where(long_enough, np.where((shared | dense) & (distinct > 2), 1, -1), 0)


def refuse_ranks(table: str, total_likeness: int) -> None:
    if total_likeness > 0:
        raise InputError(
            f"{table}: in most impressions the scores are 1, 2, 3…, so they look like ranks.\n"
            "The highest score counts as the best. If these are ranks, negate them. "
            "If higher is better already, add 0.25."
        )

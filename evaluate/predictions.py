"""Anyone's predictions for a dataset's split, lined up with its impressions.

They come as MIND's leaderboard files, or as tables with a row for each candidate.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.ragged import Array, Ragged, starts_of_runs
from bigfair.evaluate.bootstrap import MetricTotals
from bigfair.evaluate.dataset import DatasetSplit
from bigfair.evaluate.kernel import TALLIES, Kind, ScoredBatch, Tallies, rows_of, tally
from bigfair.evaluate.plan import CountingPlan
from bigfair.evaluate.workers import Step, Workers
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
from bigfair.store.scores import RowGroup
from bigfair.store.tables import conformed

ROLES = ("impression_id", "news_id", "score")

# Neighbouring rows of one impression, with hashed news ids. A leaderboard's line has no news ids.
PREDICTED = pa.schema(
    {"impression_id": pa.string(), "predicted_news": pa.binary(), "scores": pa.binary()}
)

_FAULTS = (
    "not in the split (extra)",
    "missing",
    "with an id that the dataset uses more than once",
    "repeated",
    "with a wrong number of candidates",
    "with articles other than those shown",
)
_RANK_LIKENESS = len(_FAULTS)  # the key of one more row of faults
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

    def read(self, file: NamedFile, piece: range | None = None) -> Iterator[pa.Table]:
        """`PREDICTED` rows."""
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


def open_predictions(places: Sequence[str], columns: Sequence[str]) -> list[PredictionFiles]:
    """Looks at the start of each, so that a wrong file need not wait for Spark."""
    roles = Roles(ROLES, (), parse_columns(columns, ROLES), numeric=["score"])
    opened = [PredictionFiles(place, list_files(place), roles) for place in places]
    for each in opened:
        next(each.read(each.files[0]), None)
    with_columns = (file for each in opened for file in each.files if not _is_leaderboard(file))
    refuse_unmatched(roles.given, headers_of(with_columns, roles))
    return opened


def count_predictions(
    predictions: Sequence[PredictionFiles], split: DatasetSplit, tallies: Tallies, workers: Workers
) -> list[MetricTotals]:
    """Impressions and predictions are read into one table, and come together by their id."""
    if not predictions:
        return []
    sources = {next(tallies.sources): files for files in predictions}
    schema = pa.unify_schemas([split.shown(split.groups[0]).schema, PREDICTED])
    schema = schema.append(pa.field("source", pa.int32()))  # null for an impression

    def read(items: Iterator[RowGroup | tuple[int, NamedFile, range | None]]) -> Iterator[pa.Table]:
        for item in items:
            if isinstance(item, RowGroup):
                yield conformed(split.shown(item), schema)
            else:
                for rows in sources[item[0]].read(*item[1:]):
                    yield conformed(rows.append_column("source", [[item[0]] * len(rows)]), schema)

    files = [(source, file) for source, each in sources.items() for file in each.files]
    items = [*split.groups, *((n, file, piece) for n, file in files for piece in pieces_of(file))]
    matched = Step(partial(_tally_matched, tallies.plan, list(sources)), TALLIES, "impression_id")
    tallies.count(workers, items, Step(read, schema), matched)
    for source, each in sources.items():
        faults = {row["key"]: row for row in tallies.rows(source, Kind.FAULT).to_pylist()}
        likeness = faults.pop(_RANK_LIKENESS)["sum_0"]
        if faults:
            listed = "".join(
                f"  {faults[key]['sum_0']:,} × impression {_FAULTS[key]}, such as {faults[key]['id']}\n"
                for key in sorted(faults, key=_FAULTS.__getitem__)
            )
            raise InputError(
                f"{each.place} does not match {split}:\n{listed}"
                "Predict every candidate of every impression once, and check --split."
            )
        refuse_ranks(each.place, likeness)
    return [MetricTotals(tallies, source) for source in sources]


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


def _tally_matched(
    plan: CountingPlan, sources: Sequence[int], tables: Iterator[pa.Table]
) -> Iterator[pa.Table]:
    faults: list[pa.Table] = []

    def note(source: int, key: int, count: int, example: str | None = None) -> None:
        faults.append(rows_of(source, Kind.FAULT, 0, np.array([key]), np.array([[count]]), example))

    def batches() -> Iterator[ScoredBatch]:
        for rows, source in ((rows, source) for rows in tables for source in sources):
            shown = rows.filter(rows["source"].is_null())
            scores, faulty = _line_up(shown, rows.filter(pc.field("source") == source), plan)
            note(source, _RANK_LIKENESS, rank_likeness(scores).sum())
            for key, ids in enumerate(faulty):
                if len(ids):
                    note(source, key, len(ids), pc.min(ids).as_py())
            if not any(map(len, faulty)):
                yield ScoredBatch(source, shown, scores.values)

    yield from tally(plan, batches())
    yield from faults


def _line_up(
    shown: pa.Table, predicted: pa.Table, plan: CountingPlan
) -> tuple[Ragged, list[pa.Array]]:
    """Each impression's scores in the order of its candidates, and the ids with each of `_FAULTS`."""
    ids = shown["impression_id"].combine_chunks()
    is_known = pc.is_in(predicted["impression_id"], ids)
    extra = predicted["impression_id"].filter(pc.invert(is_known)).unique()
    predicted = predicted.filter(is_known)
    # An id's first impression owns its parts, which are several if its rows did not lie together.
    owners, firsts = (
        pc.index_in(each, ids).to_numpy() for each in (predicted["impression_id"], ids)
    )

    def joined(name: str, dtype: type) -> Ragged:
        parts = Ragged.from_bytes(predicted[name], dtype)
        lengths = np.bincount(owners, parts.lengths, len(ids)).astype(np.int64)
        return Ragged(parts.take(np.argsort(owners, kind="stable")).values, lengths).take(firsts)

    news = joined("predicted_news", np.uint64)
    scores = joined("scores", np.float64)
    indexes = Ragged.from_bytes(shown["news"], np.int32)
    candidates = Ragged(plan.news_hashes[indexes.values], indexes.lengths)
    by_id, in_order = news.lengths > 0, news.lengths == 0
    comparable = by_id & (news.lengths == candidates.lengths)
    ours, theirs = (_by_news(each, comparable) for each in (candidates, news))
    differ = candidates.rows[ours][candidates.values[ours] != news.values[theirs]]
    lined_up = scores.values.copy()
    lined_up[scores.starts[candidates.rows[ours]] + candidates.places[ours]] = scores.values[
        scores.starts[news.rows[theirs]] + news.places[theirs]
    ]
    are_whole_lists = news.lengths % candidates.lengths.clip(1) == 0
    repeated = in_order & (np.bincount(owners, minlength=len(ids))[firsts] > 1)
    repeated |= (news.lengths > candidates.lengths) & are_whole_lists
    faults = [
        scores.lengths == 0,
        np.bincount(firsts)[firsts] > 1,
        repeated,
        scores.lengths != candidates.lengths,
        np.isin(np.arange(len(ids)), differ),
    ]
    first_fault = np.select(faults, range(len(faults)), -1)
    faulty = [extra, *(ids.filter(first_fault == number) for number in range(len(faults)))]
    return Ragged(lined_up, scores.lengths), faulty


def _by_news(lists: Ragged, wanted_rows: Array) -> Array:
    """The places of the wanted rows' values, sorted within each row."""
    places = np.flatnonzero(wanted_rows[lists.rows])
    return places[np.lexsort((lists.values[places], lists.rows[places]))]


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

"""Reading predictions: MIND's leaderboard files, and tables with a row for each candidate."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.ragged import Ragged, starts_of_runs
from bigfair.evaluate.sources.checks import are_ranks, refuse_malformed, scores_of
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
from bigfair.inputs.rows import Rows

ROLES = ("impression_id", "news_id", "score")

# Neighbouring rows of one impression, with hashed news ids. A leaderboard's line has no news ids.
PREDICTED = pa.schema(
    {"impression_id": pa.string(), "predicted_news": pa.binary(), "scores": pa.binary()}
)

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

    def read(self, file: NamedFile, piece: range | None) -> Iterator[pa.Table]:
        """`PREDICTED` rows."""
        if not is_leaderboard(file):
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
        next(each.read(each.files[0], None), None)
    with_columns = (file for each in opened for file in each.files if not is_leaderboard(file))
    refuse_unmatched(roles.given, headers_of(with_columns, roles))
    return opened


def is_leaderboard(file: NamedFile) -> bool:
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
    rows, scores = scores_of(rows)
    refuse_malformed(rows)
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
    refuse(pa.array(are_ranks(ranks)), "ranks that are not 1 to n, once each")
    scores = Ragged(-ranks.values, ranks.lengths).to_bytes(np.float64)
    return pa.table([parts.field("id"), pa.nulls(len(lines), pa.binary()), scores], PREDICTED)

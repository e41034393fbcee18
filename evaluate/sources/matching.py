"""Anyone's predictions for a dataset's split, lined up with its impressions."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.sources.checks import rank_likeness, refuse_ranks
from bigfair.evaluate.sources.predictions import PredictionFiles
from bigfair.evaluate.sources.shown import SHOWN, ScoredBatch
from bigfair.evaluate.sources.split import IDENTIFIED, SplitReader

MATCHED = pa.schema(
    [*IDENTIFIED, ("scores", pa.binary()), ("fault", pa.string()), ("ranks", pa.int8())]
)

_SOUND = ""


@dataclass(frozen=True)
class Fault:
    name: str
    impressions: int
    example: str
    rank_likeness: int


@dataclass(frozen=True)
class Predictions:
    files: PredictionFiles
    split: SplitReader

    def refuse_faults(self, faults: Iterable[Fault]) -> None:
        found = {fault.name: fault for fault in faults}
        sound = found.pop(_SOUND, None)
        if found or not sound:
            listed = "".join(
                f"  {fault.impressions:,} × impression {name}, such as {fault.example}\n"
                for name, fault in sorted(found.items())
            )
            raise InputError(
                f"{self.files.place} does not match {self.split.name}:\n{listed}"
                "Predict every candidate of every impression once, and check --split."
            )
        refuse_ranks(self.files.place, sound.rank_likeness)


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

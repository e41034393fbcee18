"""MIND's leaderboard file: a zip with one line of ranks for each impression."""

import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged
from bigfair.store.location import Location
from bigfair.store.scores import ScoreTable

_IMPRESSIONS_AT_ONCE = 20_000


def write_leaderboard(scores: ScoreTable, out: Location) -> int:
    """In the order of the source. Of tied candidates, the one shown first ranks first."""
    scored = scores.read().select(["source_row", "impression_id", "scores"])
    if pc.any(pc.match_substring_regex(scored["impression_id"], r"[\r\n]")).as_py():
        raise InputError("an impression id holds a line break, which this format cannot carry.")
    scored = scored.sort_by([("source_row", "ascending"), ("impression_id", "ascending")])
    packed = io.BytesIO()
    with (
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("prediction.txt", "w", force_zip64=len(scored) > 5_000_000) as text,
    ):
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

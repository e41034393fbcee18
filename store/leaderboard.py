"""The leaderboard file of MIND and EB-NeRD: a zip with a line of ranks for each row of a log."""

import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged
from bigfair.store import tables
from bigfair.store.dataset import Dataset
from bigfair.store.forgotten import Forgotten, without_forgotten
from bigfair.store.location import Location, Place
from bigfair.store.ownership import replaceable_file
from bigfair.store.scores import ScoreTable

_IMPRESSIONS_AT_ONCE = 20_000
_MARK = b"bigfair predict"


def file_for_leaderboard(out: Place) -> Location:
    return replaceable_file(out, "`predict`", _is_as_written)


def _is_as_written(file: Location) -> bool:
    with file.open() as source, zipfile.ZipFile(source) as archive:
        [member] = archive.infolist()
        # Release 4d18641 left no mark. Its member has no date, unlike one zipped from a file.
        undated = member.filename == "prediction.txt" and member.date_time[0] == 1980
        return archive.comment == _MARK or (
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
        archive.comment = _MARK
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

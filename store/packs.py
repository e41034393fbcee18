"""Thin days share files, so that a dataset's files follow its events and not its days.

All else goes by the day: a day's table keeps its name, its rows and its row groups, and only lies
in a *pack*, a Parquet file that holds the tables of one kind for many days.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import pyarrow as pa

from bigfair.store import tables
from bigfair.store.documents import Record
from bigfair.store.location import Location
from bigfair.store.manifest import DAY, Manifest, Part, by_day
from bigfair.store.tables import DataFile

THIN_DAY = 1_024  # A day with fewer impressions is thin.
DAYS_IN_A_PACK = 64

Item = TypeVar("Item")
Holder = TypeVar("Holder", bound=Record)
Moves = Mapping[DataFile, DataFile]


def busy_days(parts: Iterable[Part]) -> set[int]:
    sizes = {day: sum(part.impressions.rows for part in own) for day, own in by_day(parts).items()}
    return {day for day, size in sizes.items() if size >= THIN_DAY}


def in_batches(items: Sequence[Item], is_busy: Callable[[Item], bool]) -> list[list[Item]]:
    """The thin ones as many at a time as a pack takes, and each busy one alone."""
    thin = [item for item in items if not is_busy(item)]
    starts = range(0, len(thin), DAYS_IN_A_PACK)
    return [
        *(thin[start : start + DAYS_IN_A_PACK] for start in starts),
        *([item] for item in items if is_busy(item)),
    ]


class Batch:
    """Holds the tables of some days, and then writes them: as packs, if the days are enough."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._tables: dict[DataFile, pa.Table] = {}
        self._contents: dict[str, pa.Buffer] = {}

    def add(
        self,
        folder: str,
        table: pa.Table,
        group_rows: int = tables.ROWS_PER_ROW_GROUP,
        uneven_groups: tuple[int, ...] = (),
    ) -> DataFile:
        file, content = tables.encoded(folder, table, group_rows, uneven_groups)
        self._tables[file], self._contents[file.path] = table, content
        return file

    def write(self, days: Sequence[Holder]) -> list[Holder]:
        """Takes the records that name the tables, and returns them with where those now lie."""
        if len(days) >= DAYS_IN_A_PACK:
            moves = write_packs(self._root, self._tables)
            return [_moved(day, moves) for day in days]
        for path, content in self._contents.items():
            (self._root / path).write(content)
        return list(days)


def write_packs(root: Location, named: Mapping[DataFile, pa.Table]) -> Moves:
    """One pack for the tables that have the same columns and, but for their day, the same folder."""
    alike = defaultdict(list)
    for file, table in named.items():
        alike[re.sub(f"/{DAY}$", "", file.folder), table.schema].append(file)
    moves = {}
    for (folder, _), files in alike.items():
        whole, start = pa.concat_tables(named[file] for file in files), 0
        pack = tables.write_table(root, folder, whole, files[0].group_rows)
        for file in files:
            moves[file] = file.model_copy(update={"pack": pack, "start": start if file.rows else 0})
            start += file.rows
    return moves


def pack_stored(root: Location, files: Sequence[DataFile]) -> Moves:
    return write_packs(root, {file: tables.read_table(root, file) for file in files})


def repacked(manifest: Manifest, pack: Callable[[tuple[DataFile, ...]], Moves]) -> Manifest:
    """With the thin days packed that updates have added, once they are enough.

    A pack of which some table was replaced is written anew. So a version needs every row of its
    packs, and the rows that it has dropped, such as an erased reader's, go with the old files.
    """
    popularity = manifest.popularity
    files = [(part.day_number, file) for part in manifest.parts for file in part.files()]
    if popularity:
        files += [(day, entry.totals) for day, entry in popularity.days.items()]
        files += popularity.reports.items()
    needed_rows = Counter[str]()
    for file in {file for _, file in files}:
        needed_rows[file.stored_path] += file.rows
    due, busy = defaultdict(list), busy_days(manifest.parts)
    for day, file in files:
        if needed_rows[file.pack.path] < file.pack.rows if file.pack else day not in busy:
            due[day].append(file)
    moves: dict[DataFile, DataFile] = {}
    for days in in_batches(sorted(due), lambda _: False):
        is_full = len(days) == DAYS_IN_A_PACK
        moves |= pack(tuple(file for day in days for file in due[day] if is_full or file.pack))
    if not moves:
        return manifest
    if popularity:
        changes = {
            "days": {day: _moved(entry, moves) for day, entry in popularity.days.items()},
            "reports": {day: moves.get(file, file) for day, file in popularity.reports.items()},
        }
        popularity = popularity.model_copy(update=changes)
    parts = [_moved(part, moves) for part in manifest.parts]
    return manifest.model_copy(update={"parts": parts, "popularity": popularity})


def _moved(record: Holder, moves: Moves) -> Holder:
    files = {name: value for name, value in record if isinstance(value, DataFile)}
    return record.model_copy(update={name: moves.get(file, file) for name, file in files.items()})


def joined(days: Iterable[Sequence[DataFile]]) -> list[Sequence[DataFile]]:
    """Each day's tables, as one with the day before's if all of them follow those in their packs."""
    runs: list[Sequence[DataFile]] = []
    for files in days:
        if runs and len(files) == len(runs[-1]) and all(map(_follows, files, runs[-1])):
            runs[-1] = [
                first.model_copy(update={"rows": first.rows + file.rows, "uneven_groups": ()})
                for first, file in zip(runs[-1], files, strict=True)
            ]
        else:
            runs.append(files)
    return runs


def _follows(file: DataFile, before: DataFile) -> bool:
    return bool(file.pack) and (file.pack, file.start) == (before.pack, before.start + before.rows)

"""The readers to forget, and what was removed of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.options import ColumnMap, column_pairs
from bigfair.core.ragged import Array
from bigfair.events.ids import ROUNDED, id_of, ids_of
from bigfair.inputs.delimited import cells_by_line, separator_of
from bigfair.inputs.files import TEXT, NamedFile, list_files
from bigfair.inputs.reader import read_rows, refuse_unused_columns
from bigfair.inputs.roles import Roles, parse_columns
from bigfair.inputs.rows import Rows, are_lists, items_of, plain_value, split_ids, values_of
from bigfair.store import Dataset, tables
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location, Place
from bigfair.store.service import ERASED, MERGES, ServiceLog, erased_id
from bigfair.store.tables import DataFile

_ROLES = ("user_id",)
# While merges are looked up, such a place is passed over. It is reported when its turn comes.
_FAULTS = BigfairError, OSError, ModuleNotFoundError


@dataclass(frozen=True)
class ForgottenPlace:
    place: str
    kind: str
    counts: dict[str, int]  # such as impressions, in all of a dataset's versions


@dataclass(frozen=True)
class Forgetting:
    """What was removed. It names no reader, so it can be kept as a record."""

    users: int  # in the table
    found: int  # those of them whom some place held
    places: list[ForgottenPlace]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class Removal:
    """From one place. `asked_at` is in microseconds, and a service keeps what they do later."""

    def __init__(self, place: Location, user_ids: Sequence[str], asked_at: int) -> None:
        self.place, self.user_ids, self.asked_at = place, user_ids, asked_at
        self.forgotten = Forgotten().adding(user_ids)
        self.counts = Counter[str]()  # by what the user is told they are
        self.found = set[str]()
        self.found_parts = set[str]()  # readers whom an id seems to list
        self._parts = {part for each in user_ids for part in parts_of(each)}

    def enter_in_list(self) -> None:
        """Adds them to `forgotten.json` first. Readers that a killed command added are removed too."""
        self.forgotten = Forgotten.read(self.place).adding(self.user_ids)
        self.forgotten.write(self.place)

    def rows_among(self, user_ids: pa.ChunkedArray, name: str) -> Array:
        """Whether each row is to be removed. Those are counted under this name."""
        theirs = self.forgotten.among(user_ids)
        self.counts[name] += int(theirs.sum())
        self.found.update(pc.unique(user_ids.filter(theirs)).to_pylist())
        if self._parts:
            self.found_parts |= self._parts.intersection(pc.unique(user_ids).to_pylist())
        return theirs


def write_without(root: Location, file: DataFile, rows: Array) -> DataFile | None:
    """Every other row stays in its row group. None if there is no other."""
    if not len(rows):
        return file
    if not (kept := np.isin(np.arange(file.rows), rows, invert=True)).any():
        return None
    starts = np.cumsum([0, *file.group_sizes()[:-1]])
    sizes = tuple(size for size in np.add.reduceat(kept, starts, dtype=int).tolist() if size)
    even = DataFile(path="", rows=sum(sizes), group_rows=file.group_rows).group_sizes()
    left = tables.read_table(root, file).filter(kept)
    uneven = () if list(sizes) == even else sizes
    return tables.write_table(root, file.folder, left, file.group_rows, uneven)


def read_user_ids(table: Place, column: ColumnMap) -> list[str]:
    """Distinct, and spelled as the ETL spells them."""
    roles = Roles(_ROLES, given=parse_columns(column_pairs(column), _ROLES))
    refuse_unused_columns(roles.given, [(table, roles)])
    ids: set[str] = set()
    for file in list_files(table):
        for rows in _bare_list(file, roles) or read_rows(file, roles):
            rows.insist()
            ids.update(_ids_in(rows))
    if not ids:
        raise InputError(f"{table} holds no user_id. Check that it is the right table.")
    return sorted(ids)


def _ids_in(rows: Rows) -> Iterator[str]:
    """A cell may list several. One that looks rounded counts, since a service may have logged it."""
    is_list = are_lists(rows, "user_id")
    try:
        for cell in rows["user_id"].filter(is_list).to_pylist():
            yield from filter(None, map(id_of, items_of(cell)))
    except InputError as error:
        raise InputError(f"{rows.file}, in a list of readers: {error}") from None
    if not pa.types.is_nested(rows["user_id"].type):
        texts = values_of(rows, "user_id")
        is_rounded = pc.match_substring_regex(texts, ROUNDED).fill_null(False)
        yield from texts.filter(is_rounded).to_pylist()
        others = rows.emptied("user_id", pc.or_(is_list, is_rounded))
        yield from ids_of(others, "user_id").drop_null().to_pylist()


def parts_of(user_id: str) -> list[str]:
    """The ids that it lists, if it is in fact a list, as `7;8`, `(7, 8)` or `[U7]` may be."""
    parts = split_ids(user_id, ",;|(){}")
    return [] if parts == [user_id] else list(filter(None, map(plain_value, parts)))


def _bare_list(file: NamedFile, roles: Roles) -> Iterator[Rows] | None:
    """A text with one id on each line needs no header."""
    if file.format != TEXT:
        return None
    lines = [cells for _, cells in cells_by_line(file, separator_of(file))]
    if any(any(cells[1:]) or roles.count_required_in(cells) for cells in lines):
        return None
    ids = pa.array([cells[0] for cells in lines], pa.string())
    return iter([Rows.of(file.name, _ROLES, pa.table([ids], _ROLES), 1)])


def with_merged(
    user_ids: Sequence[str], states: list[str], logs: list[Location], datasets: list[Location]
) -> list[str]:
    """Erasing an account erases the visitors who became it too."""
    merges = pa.concat_tables([MERGES.empty_table(), *_stored_merges(logs, datasets)])
    everyone, latest = set[str](), {*user_ids, *_remembered(user_ids, states)}
    while latest:
        everyone |= latest
        is_theirs = pc.field("merged_into").isin([*latest, *map(erased_id, latest)])
        latest = set(merges.filter(is_theirs)["user_id"].to_pylist()) - everyone
    # Told before anything is removed, since these merges go too.
    accounts = merges.filter(pc.field("user_id").isin(list(everyone)))["merged_into"].to_pylist()
    if left := {each for each in accounts if each not in everyone and not each.startswith(ERASED)}:
        warn(
            f"some of these readers were merged into accounts that the table does not name "
            f"({len(left):,}), which keep their clicks. To remove those, erase the accounts too."
        )
    if hashes := {each for each in everyone - set(user_ids) if each.startswith(ERASED)}:
        everyone |= {each for each in _stored_readers(logs, datasets) if erased_id(each) in hashes}
    return sorted(everyone - hashes)


def _stored_merges(logs: list[Location], datasets: list[Location]) -> Iterator[pa.Table]:
    for log in logs:
        with suppress(*_FAULTS):
            yield ServiceLog(log).merges()
    for dataset in datasets:
        with suppress(*_FAULTS):
            if ingestion := Dataset.open(dataset).manifest.ingestion:
                yield from (tables.read_table(dataset, file) for file in ingestion.merges)


def _stored_readers(logs: list[Location], datasets: list[Location]) -> Iterator[str]:
    for log in logs:
        with suppress(*_FAULTS):
            yield from ServiceLog(log).readers()
    for dataset in datasets:
        with suppress(*_FAULTS):
            for part in Dataset.open(dataset).manifest.parts:
                user_ids = tables.read_table(dataset, part.impressions, ["user_id"])[0]
                yield from user_ids.unique().drop_null().to_pylist()


def _remembered(user_ids: Sequence[str], states: list[str]) -> Iterator[str]:
    """A service knows of merges that its log does not have yet."""
    for state in states:
        with suppress(*_FAULTS):
            from bigfair.serve.state.histories import HistoryStore
            from bigfair.serve.state.state_copy import open_log

            histories = HistoryStore(open_log(state))
            yield from (visitor for each in user_ids for visitor in histories.visitors_of(each))

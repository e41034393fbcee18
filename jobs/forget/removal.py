"""The readers to forget, and the account of what was removed from one place."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.events.ids import ROUNDED, id_of, ids_of
from bigfair.inputs.delimited import cells_by_line, separator_of
from bigfair.inputs.files import TEXT, NamedFile, list_files
from bigfair.inputs.roles import ColumnNames, Roles
from bigfair.inputs.rows import Rows
from bigfair.inputs.tables import read_rows, refuse_unused_columns
from bigfair.inputs.values import are_lists, items_of, plain_value, split_ids, values_of
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location, Place

ROLES = ("user_id",)


@dataclass
class Removal:
    place: Location
    user_ids: Sequence[str]
    asked_at: int  # in microseconds. A service keeps what they do later.
    counts: Counter[str] = field(default_factory=Counter)  # by what the user is told they are
    found: set[str] = field(default_factory=set)
    found_parts: set[str] = field(default_factory=set)  # readers whom an id seems to list

    def __post_init__(self) -> None:
        self.forgotten = Forgotten().adding(self.user_ids)
        self._parts = {part for each in self.user_ids for part in parts_of(each)}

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


def read_user_ids(table: Place, columns: ColumnNames) -> list[str]:
    """Distinct, and spelled as the ETL spells them."""
    roles = Roles(ROLES, given=columns)
    refuse_unused_columns(columns, [(table, roles)])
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
    return iter([Rows.of(file.name, ROLES, pa.table([ids], ROLES), 1)])

"""A split as row groups, and the way back from stored scores to the impressions that they are for."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part

_KEY = ["source_row", "impression_id", "user_id"]
_READ_AT_ONCE = 8

Item = TypeVar("Item")
_Key = tuple[object, ...]


@dataclass(frozen=True)
class RowGroup:
    root: Location
    part: Part
    number: int
    rows: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        return tables.read_group(self.root, self.part.impressions, self.number, columns)

    def segments(self, names: Sequence[str]) -> pa.Table:
        """Null for a day from before the segment was added."""
        stored = self.read([])
        if self.part.segments and names:
            stored = tables.read_group(self.root, self.part.segments, self.number)
        return tables.conformed(stored, pa.schema(dict.fromkeys(names, pa.string())))

    def pages(self) -> pa.ChunkedArray | None:
        """The id of the article being read, and null on any other page. None if the log lacked it."""
        if not self.part.pages:
            return None
        return tables.read_group(self.root, self.part.pages, self.number)["page"]


def row_groups(root: Location, parts: Sequence[Part]) -> list[RowGroup]:
    return [
        RowGroup(root, part, number, rows)
        for part in parts
        for number, rows in enumerate(part.impressions.group_sizes())
    ]


def evenly_spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]


class RowGroupIndex:
    """A file of scores holds whole row groups, each in its own order, so its first row tells which."""

    def __init__(self, groups: Sequence[RowGroup]) -> None:
        with ThreadPoolExecutor(_READ_AT_ONCE) as threads:
            keys = threads.map(lambda group: _key(group.read(_KEY), 0), groups)
            self._by_first_row = dict(zip(keys, groups, strict=True))

    def split_up(self, scored: pa.Table, name: object) -> Iterator[tuple[RowGroup, pa.Table]]:
        start = 0
        while start < len(scored):
            group = self._by_first_row.get(_key(scored, start))
            if group is None or start + group.rows > len(scored):
                raise InputError(
                    f"{name} holds scores of other impressions than the dataset's.\n"
                    "Remove that folder, and run `bigfair score` again."
                )
            yield group, scored.slice(start, group.rows)
            start += group.rows


def _key(table: pa.Table, row: int) -> _Key:
    return tuple(table[name][row].as_py() for name in _KEY)

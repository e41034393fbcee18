"""Rewriting stored files without some readers. Nothing but `forget` changes a stored file.

A local disk replaces a file in one step. Other stores may be left with no file or an empty one, so
there a spare copy is written first.
"""

import re
from collections.abc import Iterable

import numpy as np

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.store import tables
from bigfair.store.location import PARTIAL_ENDING, Location
from bigfair.store.ownership import FolderKind, files_in
from bigfair.store.records import Document
from bigfair.store.tables import DataFile

_SPARE = re.compile(r"(?P<folder>(.*/)?)\.(?P<name>[^/]+)\.bigfair-spare")


def overwrite(file: Location, content: bytes | Document) -> None:
    if isinstance(content, Document):
        content = content.model_dump_json(indent=1).encode()
    if file.local:
        file.write(content)
        return
    spare = file.parent / f".{file.name}.bigfair-spare"
    spare.write(content)
    file.write(content)
    spare.remove()


def remove_partial_copies(file: Location) -> None:
    """Of a file that lies among a user's. A killed writer leaves them."""
    for name in file.parent.names():
        if re.fullmatch(re.escape(file.name) + PARTIAL_ENDING, name):
            (file.parent / name).remove()


def restore_from_spares(root: Location, paths: Iterable[str]) -> None:
    """Finish what a killed `overwrite` began."""
    for found in filter(None, map(_SPARE.fullmatch, paths)):
        spare, file = root / found[0], root / (found["folder"] + found["name"])
        if spare.has_content() and not file.has_content():
            file.write(spare.read())
        spare.remove()


def refuse_links(root: Location, kind: FolderKind) -> None:
    """What lies behind a link may be another folder's, and so can be neither removed nor left."""
    for path in files_in(root, ""):
        if (link := root / path).is_link():
            behind = (f"{path}/{each}" for each in files_in(link, ""))
            if kind.wrote(path) or any(map(kind.wrote, behind)):
                raise InputError(
                    f"{link} is a link, and what lies behind it may belong to another folder.\n"
                    "Put a copy in its place, and repeat the command."
                )


def write_without(root: Location, file: DataFile, rows: Array) -> DataFile | None:
    """Every other row stays in its row group. None if there is no other."""
    kept = np.ones(file.rows, bool)
    kept[rows] = False
    if not kept.any():
        return None
    starts = np.cumsum([0, *file.group_sizes()[:-1]])
    sizes = tuple(size for size in np.add.reduceat(kept, starts, dtype=int).tolist() if size)
    even = DataFile(path="", rows=sum(sizes), group_rows=file.group_rows).group_sizes()
    left = tables.read_table(root, file).filter(kept)
    uneven = () if list(sizes) == even else sizes
    return tables.write_table(root, file.folder, left, file.group_rows, uneven)

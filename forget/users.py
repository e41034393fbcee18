"""The table of readers to forget."""

from collections.abc import Iterator

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.inputs.delimited import cells_by_line, separator_of
from bigfair.inputs.files import TEXT, NamedFile, list_files
from bigfair.inputs.roles import ColumnNames, Roles
from bigfair.inputs.rows import Rows
from bigfair.inputs.tables import read_rows, refuse_unused_columns
from bigfair.inputs.values import ids_of
from bigfair.store.location import Place

ROLES = ("user_id",)


def read_user_ids(table: Place, columns: ColumnNames) -> list[str]:
    """Distinct, and spelled as the ETL spells them."""
    roles = Roles(ROLES, given=columns)
    refuse_unused_columns(columns, [(table, roles)])
    ids: set[str] = set()
    for file in list_files(table):
        for rows in _bare_list(file, roles) or read_rows(file, roles):
            rows.insist()
            ids.update(ids_of(rows, "user_id").drop_null().to_pylist())
    if not ids:
        raise InputError(f"{table} holds no user_id. Check that it is the right table.")
    return sorted(ids)


def _bare_list(file: NamedFile, roles: Roles) -> Iterator[Rows] | None:
    """A text with one id on each line needs no header."""
    if file.format != TEXT:
        return None
    lines = [cells for _, cells in cells_by_line(file, separator_of(file))]
    if any(any(cells[1:]) or roles.count_required_in(cells) for cells in lines):
        return None
    ids = pa.array([cells[0] for cells in lines], pa.string())
    return iter([Rows.of(file.name, ROLES, pa.table([ids], ROLES), 1)])

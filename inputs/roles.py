"""Which of a table's columns plays which role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bigfair.core.errors import InputError
from bigfair.inputs.delimited import plain_name

ColumnNames = Mapping[str, Sequence[str]]  # the names that the user has given each role


def parse_columns(pairs: Sequence[str], roles: Sequence[str]) -> ColumnNames:
    """From `--column ROLE=NAME`. A role may be given once for each table."""
    names: dict[str, list[str]] = {}
    for pair in pairs:
        role, _, name = (part.strip() for part in pair.partition("="))
        if role not in roles or not name:
            raise InputError(
                f"--column {pair} is not ROLE=NAME. The roles are {', '.join(roles)}, "
                "and NAME is your table's column."
            )
        names.setdefault(role, []).append(name)
    return names


@dataclass(frozen=True)
class Roles:
    required: Sequence[str]
    optional: Sequence[str] = ()
    given: ColumnNames = field(default_factory=dict)
    layouts: Sequence[Sequence[str]] = ()  # the columns of known files that come with no header

    def layout_of(self, cells: Sequence[str]) -> list[str] | None:
        """For a file's first full row. A header's first name has no digit, unlike an id."""
        fitting = [list(layout) for layout in self.layouts if len(layout) == len(cells)]
        return fitting[0] if fitting and any(sign.isdigit() for sign in cells[0]) else None

    def matches(self, role: str, names: Sequence[str]) -> list[int]:
        """The columns with a name given for the role, or else with the role's own."""
        for wanted in (*self.given.get(role, ()), role):
            exact = [place for place, name in enumerate(names) if name == wanted]
            alike = [place for place, name in enumerate(names) if _is_spelling(name, wanted)]
            if exact or alike:
                return exact or alike
        return []

    def likeness_to_header(self, cells: Sequence[str]) -> tuple[int, bool]:
        named = sum(bool(self.matches(role, cells)) for role in self.required)
        return named, sum(map(bool, cells)) > 1

    def find(self, names: Sequence[str], table: str) -> dict[str, int]:
        """The place of each role that the table has."""
        places = {}
        for role in (*self.required, *self.optional):
            found = self.matches(role, names)
            if len(found) > 1:
                raise InputError(
                    f"{table} has {len(found)} columns that could be {role} "
                    f"({', '.join(names[place] for place in found)}). Rename all but one."
                )
            if found:
                places[role] = found[0]
            elif role in self.required:
                raise self.lacks(role, names, table)
        return places

    def lacks(self, role: str, names: Sequence[str], table: str) -> InputError:
        wanted = " or ".join([*self.given.get(role, ()), role])
        return InputError(
            f"{table} has no column {wanted}. Its columns are: {', '.join(names)[:300]}\n"
            f"Name the right one with --column {role}=NAME. A text file needs a header row."
        )


def _is_spelling(name: str, wanted: str) -> bool:
    """A type may follow a colon, as in RecBole's `user_id:token`."""
    return plain_name(wanted) in (plain_name(name), plain_name(name.partition(":")[0]))

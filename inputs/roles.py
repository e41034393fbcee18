"""Which of a table's columns plays which role."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.core.options import plain_name

ColumnNames = Mapping[str, Sequence[str]]  # for each role

_KEYS = ("user_id", "impression_id", "news_id", "title")


def words_of(name: str) -> list[str]:
    """`isClick`, `IS_CLICK` and `is click` have the same."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def parse_columns(pairs: Sequence[str], roles: Sequence[str]) -> ColumnNames:
    """From `--column ROLE=NAME`. A role may have several names."""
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


def other_column(name: str) -> str:
    """What a column that plays no role is called among those that do, in a way that Spark takes."""
    return "column_" + re.sub(r"\W", "_", name)


def segment_role(name: str) -> str:
    return "segment_" + plain_name(name)


@dataclass(frozen=True)
class Roles:
    """The columns that a command wants of a table, and the names that each may have there."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    given: ColumnNames = field(default_factory=dict)  # the user's names, which come first
    aliases: ColumnNames = field(default_factory=dict)  # usual names, which come last
    numeric: Sequence[str] = ()  # the roles whose text may have a decimal mark
    segments: Sequence[str] = ()  # columns that are read, if they are there, under `segment_role`
    anonymous: Sequence[str] = ()  # user ids that give way to the role's next column
    also_reads: Callable[[str], bool] | None = None  # by name, columns that play no role
    # For a kind of file that comes with no header: its columns' names, from its first rows.
    by_position: Callable[[Sequence[list[str]]], list[str] | None] | None = None

    def __contains__(self, role: str) -> bool:
        return role in self.required or role in self.optional

    @property
    def asked_names(self) -> list[str]:
        """All that the user named."""
        return [*self._role_names, *self.segments]

    @property
    def _role_names(self) -> list[str]:
        return [name for role, names in self.given.items() if role in self for name in names]

    def making_optional(self, roles: Sequence[str]) -> "Roles":
        required = [role for role in self.required if role not in roles]
        optional = list(dict.fromkeys([*self.optional, *roles]))
        return replace(self, required=required, optional=optional)

    def matches(self, role: str, names: Sequence[str]) -> list[list[int]]:
        """For each of the role's columns, the places that could be it."""
        given = self.given.get(role, ())
        if named := [places for name in given if (places := places_of(name, names))]:
            return named
        for usual in (role, *self.aliases.get(role, ())):
            if (places := places_of(usual, names)) and not self._gives_way(role, places, names):
                return [places]
        # A place comes last, as it is usually meant for another table, which has no header.
        found = [[place] for name in given for place in range(len(names)) if name == str(place + 1)]
        return found if found and self.count_required_in(names) < len(self.required) else []

    def _gives_way(self, role: str, places: Sequence[int], names: Sequence[str]) -> bool:
        """A column that --column gave one role loses the role of its name, if that is optional."""
        named = {place for name in self._role_names for place in places_of(name, names)}
        return role not in (*self.required, *_KEYS) and named.issuperset(places)

    def count_required_in(self, cells: Sequence[str]) -> int:
        """How many required roles a row names. A number is no sign of a header."""
        words = [cell for cell in cells if not cell.isdecimal()]
        known = ((*self.given.get(r, ()), r, *self.aliases.get(r, ())) for r in self.required)
        return sum(any(places_of(name, words) for name in names) for names in known)

    def find(self, names: Sequence[str], table: str) -> dict[str, int]:
        return {role: places[0] for role, places in self.find_all(names, table).items()}

    def find_all(self, names: Sequence[str], table: str) -> dict[str, list[int]]:
        """As `present`, but a table that lacks a required role is refused."""
        places = self.present(names, table)
        for role in self.required:
            if role not in places:
                wanted = [*self.given.get(role, ()), role]
                raise InputError(
                    f"{table} has no column {' or '.join(wanted)}.{suggestion(wanted[0], names)} "
                    f"Its columns are: {', '.join(names)[:300]}\n"
                    f"Name the right one with --column {role}=NAME. A text file needs a header "
                    "row, or each column's place for its NAME, where 1 is the first."
                )
        return places

    def places_to_read(self, names: Sequence[str], table: str) -> list[int]:
        """Of a file's own columns. A role that it lacks may be in a cell or a folder's name."""
        plain = [place for places in self.present(names, table).values() for place in places]
        return list(dict.fromkeys([*plain, *self.holders(names)]))

    def holders(self, names: Sequence[str]) -> list[int]:
        """The columns whose cells may hold a field that was asked for, as `items` does `items.id`."""
        found = []
        for name in self.asked_names:
            while "." in name and not places_of(name, names):
                name = name.rpartition(".")[0]
                found += places_of(name, names)[:1]
        return list(dict.fromkeys(found))

    def present(self, names: Sequence[str], table: str) -> dict[str, list[int]]:
        """The places of each role, and of each other column, that the table has."""
        matches = {role: self.matches(role, names) for role in (*self.required, *self.optional)}
        matches |= {segment_role(name): [places_of(name, names)] for name in self.segments}
        places: dict[str, list[int]] = {}
        for role, columns in matches.items():
            for found in filter(None, columns):
                if len(found) > 1:
                    raise InputError(
                        f"{table} has {len(found)} columns that could be {role} "
                        f"({', '.join(names[place] for place in found)}). Rename all but one."
                    )
                places.setdefault(role, []).extend(found)
        if not self.also_reads:
            return places
        taken = {place for role, found in places.items() if role in self for place in found}
        others = [place for place in range(len(names)) if place not in taken]
        return places | {other_column(names[n]): [n] for n in others if self.also_reads(names[n])}


def places_of(wanted: str, names: Sequence[str]) -> list[int]:
    """The columns with exactly that name, or else with another spelling, the outermost first."""
    exact = [place for place, name in enumerate(names) if name == wanted]
    alike = [place for place, name in enumerate(names) if _is_spelling(name, wanted)]
    return exact or [place for place in alike if "." not in names[place]] or alike


def _is_spelling(name: str, wanted: str) -> bool:
    """A type may follow a colon, as in RecBole's `user_id:token`."""
    return plain_name(wanted) in (plain_name(name), plain_name(name.partition(":")[0]))


@dataclass(frozen=True)
class Header:
    """The names of one file's columns, and the roles that it is read with."""

    roles: Roles
    names: Sequence[str]

    def places(self, role: str) -> list[int]:
        """Of the columns that are read for the role."""
        matches = self.roles.matches(role, self.names) if role in self.roles else []
        return [places[0] for places in matches]

    def has(self, role: str, name: str) -> bool:
        """Whether `--column ROLE=NAME` finds a column here, by its name or its place."""
        is_place = any(name == str(place + 1) for place in self.places(role))
        return is_place or (role in self.roles and bool(places_of(name, self.names)))


def refuse_unmatched(given: ColumnNames, headers: Iterable[Header]) -> None:
    """Refuse a --column that no table has, since the role's usual name would silently stand in.

    It takes only as many headers as it needs, and notes where a role has several columns.
    """
    left = [(role, name) for role, names in given.items() for name in names]
    seen: list[Header] = []
    for header in headers if left else ():
        seen.append(header)
        for role in dict(left):
            if len(columns := dict.fromkeys(header.names[n] for n in header.places(role))) > 1:
                note(f"{role} is the first of {', '.join(columns)} that is not empty in each row.")
        left = [(role, name) for role, name in left if not header.has(role, name)]
        if not left:
            return
    for role, name in left:
        names = [*dict.fromkeys(n for header in seen if role in header.roles for n in header.names)]
        listed = f"The columns are: {', '.join(names)[:300]}" if names else "Leave that option out."
        raise InputError(
            f"--column {role}={name}: no table with that role has a column {name}."
            f"{suggestion(name, names)}\n{listed}"
        )


def suggestion(wanted: str, names: Sequence[str]) -> str:
    """The order of a name's words does not count."""
    by_words = {" ".join(sorted(words_of(name))): name for name in names}
    close = difflib.get_close_matches(" ".join(sorted(words_of(wanted))), by_words, 1, 0.75)
    return f" Did you mean {by_words[close[0]]}?" if close else ""


def refuse_absent(segments: Sequence[str], headers: Iterable[Header], option: str) -> None:
    """Some of a table's files may lack a segment's column, but not all of them."""
    left, seen = list(segments), dict[str, None]()
    for header in headers if left else ():
        seen |= dict.fromkeys(header.names)
        left = [name for name in left if not places_of(name, header.names)]
        if not left:
            return
    for name in left:
        raise InputError(
            f"{option} {name}: the table has no such column.{suggestion(name, list(seen))}\n"
            f"Its columns are: {', '.join(seen)[:300]}"
        )

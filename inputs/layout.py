"""Where a text table's rows begin, and what its columns are called."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from bigfair.inputs.roles import Roles


@dataclass(frozen=True)
class Layout:
    names: list[str]
    headings: int  # the rows of titles and header
    by_position: bool = False


def find_layout(head: Sequence[list[str]], roles: Roles) -> Layout:
    """From the cells of a file's first rows. `roles.find` says what such a layout still lacks."""

    def likeness_to_header(row: int) -> tuple[int, bool]:
        return roles.count_required_in(head[row]), not _is_title(head[row])

    top = max(range(len(head)), key=likeness_to_header)
    named = Layout(head[top], top + 1)
    if roles.count_required_in(named.names) == len(roles.required) or not roles.by_position:
        return named
    rows = list(itertools.dropwhile(_is_title, head))
    if not rows or not (names := roles.by_position(rows)):
        return named

    ids_have_digits = 2 * sum(has_digit(cells[0]) for cells in rows) >= len(rows)

    def is_heading(cells: list[str]) -> bool:
        """A header with names that we do not know has no digits, unlike ids and times."""
        names_a_role = roles.count_required_in(cells) and not has_digit(cells[0])
        lacks_digits = ids_have_digits and not has_digit("".join(cells))
        return bool(_is_title(cells) or names_a_role or lacks_digits)

    headings = list(itertools.takewhile(is_heading, head))
    width = len(headings[-1]) if headings else 0
    unnamed = [f"#{place + 1}" for place in range(len(names), width)]
    return Layout(names + unnamed, len(headings), by_position=True)


def _is_title(cells: Sequence[str]) -> bool:
    return sum(map(bool, cells)) <= 1


def has_digit(text: str) -> bool:
    return any(character.isdigit() for character in text)

"""One table for a terminal, a page, a notebook, LaTeX and CSV. This module must import quickly."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from bigfair.core.console import print_table

Interval = tuple[float, float]
Record = Mapping[str, Any]  # a row of a CSV file

_LONGEST_WORD = 11  # A heading with a longer one may break within it.
_FORMULA = re.compile(r"\s*[=+@-]")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "\n": " ", "[": "{[}", "−": "-"}


class Entry(str):
    """Text with a `detail` in brackets. A page sets that small, and colours by the `outcome`."""

    main: str
    detail: str
    outcome: str

    def __new__(cls, main: str, detail: str = "", outcome: str = "") -> "Entry":
        cell = super().__new__(cls, f"{main} [{detail}]" if detail else main)
        cell.main, cell.detail, cell.outcome = main, detail, outcome
        return cell


def in_points(value: float | None, interval: Interval | None, outcome: str | None = None) -> Entry:
    """A metric times 100, with its interval. With an `outcome` it is a difference, and has a sign."""
    if value is None:
        return Entry("-")
    sign = "" if outcome is None else "+"
    main, *ends = (f"{100 * number:{sign}z.2f}" for number in (value, *(interval or ())))
    return Entry(main, ", ".join(ends), outcome or "")


@dataclass(frozen=True)
class Table:
    """The first column labels the rows. Put the most useful one next: a phone shows it first."""

    title: str
    header: list[str]
    rows: Sequence[Sequence[str]]

    def print(self) -> None:
        print_table(self.title, self.header, self.rows)

    def html(self) -> str:
        def heading(name: str) -> str:
            is_long = any(len(word) > _LONGEST_WORD for word in name.split())
            return f'<th scope="col" class="{"long" * is_long}">{escape(name)}</th>'

        def row(cells: Sequence[str]) -> str:
            label, *figures = (each if isinstance(each, Entry) else Entry(each) for each in cells)
            data = "".join(f'<td class="{each.outcome}">{_html_of(each)}</td>' for each in figures)
            return f'<tr><th scope="row">{_html_of(label)}</th>{data}</tr>\n'

        return (
            f'<h3>{escape(self.title)}</h3>\n<div class="scroll" tabindex="0" '
            f'style="--columns: {len(self.header)}"><table>\n'
            f"<thead><tr>{''.join(map(heading, self.header))}</tr></thead>\n"
            f"<tbody>\n{''.join(map(row, self.rows))}</tbody>\n</table></div>"
        )

    def latex(self) -> str:
        """It needs the booktabs package."""

        def escaped(text: str) -> str:
            if isinstance(text, Entry) and text.detail:
                return rf"\shortstack{{{escaped(text.main)}\\\tiny {escaped(f'[{text.detail}]')}}}"
            return re.sub(r"[\\~^<>−\n\[&%$#_{}]", lambda m: _LATEX.get(m[0], f"\\{m[0]}"), text)

        header, *rows = (
            " & ".join(map(escaped, row)) + r" \\" for row in (self.header, *self.rows)
        )
        columns = "l" + "r" * (len(self.header) - 1)
        lines = [r"\begin{table*}", r"\centering\small", rf"\begin{{tabular}}{{{columns}}}"]
        lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join([*lines, rf"\caption{{{escaped(self.title)}}}", r"\end{table*}", ""])

    def records(self) -> list[Record]:
        return [dict(zip(self.header, row, strict=True)) for row in self.rows]


def _html_of(cell: Entry) -> str:
    detail = re.sub(r", (?=[-+−\d.%]+$)", " to\u00a0", cell.detail)  # between an interval's ends
    return escape(cell.main) + (f" <small>{escape(detail)}</small>" if detail else "")


def notebook_html(sentences: Iterable[str], tables: Iterable[Table]) -> str:
    paragraphs = [f"<p>{escape(sentence)}</p>" for sentence in sentences]
    return "\n".join([*paragraphs, *(table.html() for table in tables if table.rows)])


def as_csv(records: Sequence[Record]) -> str:
    """An `interval` becomes `low` and `high`, and a record within a record prefixes its columns."""
    flat = [dict(_columns(record)) for record in records]
    writer = csv.DictWriter(text := io.StringIO(), flat[0])
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue()


def _columns(record: Record, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _columns(value, f"{prefix}{name}_")
        elif name.endswith("interval"):
            ends = (prefix + name.replace("interval", end) for end in ("low", "high"))
            yield from zip(ends, value or (None, None), strict=True)
        elif isinstance(value, str) and _FORMULA.match(value):
            yield prefix + name, f"'{value}"  # A spreadsheet would run it as a formula.
        else:
            yield prefix + name, value

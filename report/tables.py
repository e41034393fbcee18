"""A result's tables as text, for a terminal, a report or a notebook."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def notebook_html(sentences: Iterable[str], tables: Iterable[Table]) -> str:
    paragraphs = [f"<p>{escape(sentence)}</p>" for sentence in sentences]
    return "\n".join([*paragraphs, *(_as_html(table) for table in tables if table.rows)])


def _as_html(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in table.rows)
    return (
        f"<table><caption>{escape(table.title)}</caption>"
        f"<thead>{row('th', table.header)}</thead><tbody>{body}</tbody></table>"
    )

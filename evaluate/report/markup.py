"""What the templates do to text. Users' text is escaped first, so it cannot pass for a tag."""

import re

from markupsafe import Markup, escape

_HEADING = re.compile(r'<h2(?: id="(?P<id>[\w-]+)")?>(?P<title>.*?)</h2>', re.DOTALL)
_FLAG = re.compile(r"(?<![\w-])--[a-z-]{2,22}\b(?: -?\d[\d.]{0,7}\b(?![/-])| [A-Z]{3,9}\b)?")


def with_section_links(content: str) -> Markup:
    """Gives each <h2> an id, and puts links to them all before the first."""
    titles: dict[str, str] = {}

    def with_id(heading: re.Match[str]) -> str:
        words = re.findall(r"[a-z0-9]+", Markup(heading["title"]).striptags().lower())
        name = heading["id"] or "-".join(words) or "section"
        name += f"-{len(titles)}" if name in titles else ""
        titles[name] = heading["title"]
        return f'<h2 id="{name}">{heading["title"]}</h2>'

    before, first, after = _HEADING.sub(with_id, str(content)).partition("<h2 ")
    links = "".join(f'<a href="#{name}">{title}</a>\n' for name, title in titles.items())
    contents = f'<nav aria-label="Sections">\n{links}</nav>\n' if titles else ""
    return Markup(before + contents + first + after)


def with_flags(sentence: str) -> Markup:
    """Sets each command-line flag and its value apart, so that one click selects them."""
    return Markup(_FLAG.sub(r"<code>\g<0></code>", str(escape(sentence))))

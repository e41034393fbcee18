"""Sphinx's settings. `make docs` builds the site from the Markdown files as they are."""

import re

from bigfair import __version__

project = "bigfair"
release = __version__
extensions = ["myst_parser"]
myst_heading_anchors = 4
html_theme = "furo"
html_title = f"bigfair {__version__}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["tables.css"]


def add_sidebar(_app, page, source):
    """The index's sections and their links become the sidebar, so that no page needs a directive."""
    if page == "index":
        for section in source[0].split("\n## ")[1:]:
            title, pages = section.partition("\n")[0], re.findall(r"\]\(([^)#]+)\.md\)", section)
            lines = ["```{toctree}", ":hidden:", f":caption: {title}", *pages, "```"]
            source[0] += "\n" + "\n".join(lines) + "\n"


def setup(app):
    app.connect("source-read", add_sidebar)

"""Forgetting in a report, whose examples each show one reader's clicks, but no id."""

import json
import re
from collections.abc import Callable, Container

import pyarrow as pa

from bigfair.core.console import warn
from bigfair.core.hashing import hash_text
from bigfair.evaluate.report.folder import PAGE, report_folder
from bigfair.evaluate.sources.scope import reader_groups
from bigfair.jobs.forget.removal import Removal
from bigfair.jobs.forget.rewriting import overwrite, remove_partial_copies

_METRICS = "metrics.json"
_EXAMPLE = re.compile(
    r'<section(?: data-reader-group="(?P<group>\d+)")?>\n<h3>A \w+ reader: .*?</section>\n',
    re.DOTALL,
)
_NO_EXAMPLES_LEFT = re.compile(
    r'<h2[^>]*>Example rankings</h2>\n[^\n]*\n<div class="examples">\n</div>\n'
)
_LINK_TO_EXAMPLES = '<a href="#example-rankings">Example rankings</a>\n'

_Editing = Callable[[str, Container[int | None]], tuple[str, int]]


def forget_in_report(removal: Removal) -> None:
    # An earlier release did not note an example's group, so it may be anybody's.
    groups = {None, *reader_groups(hash_text(pa.array(removal.user_ids))).tolist()}
    folder = report_folder(removal.place)
    editings: dict[str, _Editing] = {PAGE: _page_without, _METRICS: _metrics_without}
    for name, without in editings.items():
        if not (file := removal.place / name).is_file():
            continue
        remove_partial_copies(file)
        text, removed = without(file.read().decode(errors="replace"), groups)
        if removed and not folder.owns(name):
            warn(f"{file} is not as bigfair wrote it, so its examples stay. Remove them by hand.")
        elif removed:
            with folder.amending(name, text.encode()):
                overwrite(file, text.encode())
            removal.counts["examples"] = removed


def _page_without(page: str, groups: Container[int | None]) -> tuple[str, int]:
    theirs = [
        found[0]
        for found in _EXAMPLE.finditer(page)
        if (int(found["group"]) if found["group"] else None) in groups
    ]
    for example in theirs:
        page = page.replace(example, "")
    page, is_emptied = _NO_EXAMPLES_LEFT.subn("", page)
    return (page.replace(_LINK_TO_EXAMPLES, "") if is_emptied else page), len(theirs)


def _metrics_without(text: str, groups: Container[int | None]) -> tuple[str, int]:
    try:
        fields = json.loads(text)
        examples = fields["examples"]
        kept = [each for each in examples if each.get("reader_group") not in groups]
    except (ValueError, LookupError, TypeError, AttributeError):  # A study's, or a user's own.
        return text, 0
    edited = json.dumps(fields | {"examples": kept}, indent=1, ensure_ascii=False)
    return edited, len(examples) - len(kept)

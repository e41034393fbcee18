"""Forgetting in files that keep their names: a service's log, single outputs, and reports."""

import json
import re
from collections.abc import Container

import pyarrow as pa
import pyarrow.parquet as pq

from bigfair.core.console import warn
from bigfair.core.hashing import hash_text, reader_key
from bigfair.core.ragged import as_array
from bigfair.evaluate.plan import reader_groups
from bigfair.inputs.rows import each_distinct, plain_value
from bigfair.jobs.forget.removal import Removal
from bigfair.report.page import PAGE, report_folder
from bigfair.store.location import PARTIAL_ENDING, Location
from bigfair.store.migrations import spellings_of
from bigfair.store.ownership import Claim
from bigfair.store.service import SERVICE_LOG, ServiceLog
from bigfair.store.tables import opened_parquet

_OUTPUT_MARKS = {(b"written_by", b"bigfair predict"), (b"made_by", b"bigfair embed")}
_EXAMPLE = re.compile(
    r'<section(?: data-reader-group="(?P<group>\d+)")?>\n<h3>A \w+ reader: .*?</section>\n',
    re.DOTALL,
)
_NO_EXAMPLES_LEFT = re.compile(
    r'<h2[^>]*>Example rankings</h2>\n[^\n]*\n<div class="examples">\n</div>\n'
)
_LINK_TO_EXAMPLES = '<a href="#example-rankings">Example rankings</a>\n'


def is_output(file: Location) -> bool:
    """Whether `predict` or `embed --histories` wrote it."""
    try:
        with file.open() as source:
            schema = pq.read_schema(source)
    except (OSError, pa.ArrowException):
        return False
    return "user_id" in schema.names and bool(_OUTPUT_MARKS & (schema.metadata or {}).items())


def _remove_partial_copies(file: Location) -> None:
    """Of a file that lies among a user's. A killed writer leaves them."""
    for name in file.parent.names():
        if re.fullmatch(re.escape(file.name) + PARTIAL_ENDING, name):
            (file.parent / name).remove()


def forget_in_output(removal: Removal) -> None:
    _remove_partial_copies(removal.place)
    _forget_in_file(removal, removal.place, "rows")


def forget_in_log(removal: Removal, _: Claim) -> None:
    """The lists come first. A service then erases them from its state, and checks what it writes."""
    root = removal.place
    keys = (reader_key(each) for user_id in removal.user_ids for each in spellings_of(user_id))
    ServiceLog(root).erasures.add(dict.fromkeys(keys, removal.asked_at))
    removal.enter_in_list()
    forget_in_logged(removal, "events")


def forget_in_logged(removal: Removal, kind: str) -> None:
    root = removal.place
    # If a writer is still at work on one of these, it tries again.
    SERVICE_LOG.remove(root, (p for p in SERVICE_LOG.own_files(root, kind) if ".partial" in p))
    for path in SERVICE_LOG.own_files(root, kind):
        # On Azure an upload that has just begun is an empty file.
        if path.endswith(".parquet") and (root / path).has_content():
            _forget_in_file(removal, root / path, kind)


def _forget_in_file(removal: Removal, file: Location, name: str) -> None:
    sink, start = pa.BufferOutputStream(), 0
    with opened_parquet(file) as parquet:
        # Release 0.3.0 logged ids as they were sent.
        sent = as_array(parquet.read(["user_id"])[0])
        user_ids = each_distinct(sent, lambda each: plain_value(each) or each, pa.string())
        if not (theirs := removal.rows_among(user_ids, name)).any():
            return
        with pq.ParquetWriter(
            sink, parquet.schema_arrow, compression="zstd", write_page_checksum=True
        ) as writer:
            for group in map(parquet.read_row_group, range(parquet.num_row_groups)):
                writer.write_table(group.filter(~theirs[start : start + len(group)]))
                start += len(group)
    if theirs.all():
        file.remove()
    else:
        file.overwrite(sink.getvalue().to_pybytes())


def forget_in_report(removal: Removal) -> None:
    # An earlier release did not note an example's group, so it may be anybody's.
    groups = {None, *reader_groups(hash_text(pa.array(removal.user_ids))).tolist()}
    folder = report_folder(removal.place)
    for name, without in ((PAGE, _page_without), ("metrics.json", _metrics_without)):
        if not (file := removal.place / name).is_file():
            continue
        _remove_partial_copies(file)
        text, removed = without(file.read().decode(errors="replace"), groups)
        if removed and not folder.owns(name):
            warn(f"{file} is not as bigfair wrote it, so its examples stay. Remove them by hand.")
        elif removed:
            with folder.amending(name, text.encode()):
                file.overwrite(text.encode())
            removal.counts["examples"] = removed


def _page_without(text: str, groups: Container[int | None]) -> tuple[str, int]:
    def kept(found: re.Match[str]) -> str:
        return "" if (int(found["group"]) if found["group"] else None) in groups else found[0]

    page, examples = _EXAMPLE.subn(kept, text)
    removed = examples - len(_EXAMPLE.findall(page))
    page, is_emptied = _NO_EXAMPLES_LEFT.subn("", page)
    return (page.replace(_LINK_TO_EXAMPLES, "") if is_emptied else page), removed


def _metrics_without(text: str, groups: Container[int | None]) -> tuple[str, int]:
    try:
        fields = json.loads(text)
        examples = fields["examples"]
        kept = [each for each in examples if each.get("reader_group") not in groups]
    except (ValueError, LookupError, TypeError, AttributeError):  # A study's, or a user's own.
        return text, 0
    edited = json.dumps(fields | {"examples": kept}, indent=1, ensure_ascii=False)
    return edited, len(examples) - len(kept)

"""Forgetting in Parquet files that keep their names: a service's log, and single outputs."""

import pyarrow as pa
import pyarrow.parquet as pq

from bigfair.core.errors import unreadable
from bigfair.core.hashing import reader_key
from bigfair.core.ragged import as_array
from bigfair.inputs.values import each_distinct, plain_value
from bigfair.jobs.forget.removal import Removal
from bigfair.jobs.forget.rewriting import overwrite, remove_partial_copies
from bigfair.store.location import Location
from bigfair.store.lock import Claim
from bigfair.store.migrations import spellings_of
from bigfair.store.service_log import SERVICE_LOG, ServiceLog

_OUTPUT_MARKS = {(b"written_by", b"bigfair predict"), (b"made_by", b"bigfair embed")}


def is_output(file: Location) -> bool:
    """Whether `predict` or `embed --histories` wrote it."""
    try:
        with file.open() as source:
            schema = pq.read_schema(source)
    except (OSError, pa.ArrowException):
        return False
    return "user_id" in schema.names and not _OUTPUT_MARKS.isdisjoint(
        (schema.metadata or {}).items()
    )


def forget_in_output(removal: Removal) -> None:
    remove_partial_copies(removal.place)
    _forget_in_file(removal, removal.place, "rows")


def forget_in_log(removal: Removal, _: Claim) -> None:
    """The lists come first. A service then erases them from its state, and checks what it writes."""
    root = removal.place
    keys = (reader_key(each) for user_id in removal.user_ids for each in spellings_of(user_id))
    ServiceLog(root).erasures.add(dict.fromkeys(keys, removal.asked_at))
    removal.enter_in_list()
    # If a writer is still at work on one of these, it tries again.
    SERVICE_LOG.remove(
        root, [p for p in SERVICE_LOG.own_files(root, "events") if p.endswith(".partial")]
    )
    for path in SERVICE_LOG.own_files(root, "events"):
        # On Azure an upload that has just begun is an empty file.
        if path.endswith(".parquet") and (root / path).has_content():
            _forget_in_file(removal, root / path, "events")


def _forget_in_file(removal: Removal, file: Location, name: str) -> None:
    sink, start = pa.BufferOutputStream(), 0
    try:
        with file.open() as source:
            parquet = pq.ParquetFile(source, page_checksum_verification=True)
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
    except (OSError, pa.ArrowException) as error:
        raise unreadable(file, error) from error
    if theirs.all():
        file.remove()
    else:
        overwrite(file, sink.getvalue().to_pybytes())

"""Filling a model's folder. A second export keeps what is sound, and mends what is not."""

from collections.abc import Callable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import Meter, note
from bigfair.core.errors import refuse_changes
from bigfair.serve.bulk import NEWS_ROLES
from bigfair.serve.ranking.encoders import Encoders, fastest_device
from bigfair.store.location import Location
from bigfair.store.lock import Claim
from bigfair.store.model import (
    CARD_FILE,
    MODEL,
    MODEL_FILE,
    NEWS_FILE,
    POPULARITY_FILE,
    UNTITLED_FILE,
    ModelFolder,
    ModelRecord,
    is_edited_card,
    sealed_card,
    vector_column,
)

_TITLES_AT_ONCE = 1_024


def write_model(
    held: Claim,
    record: ModelRecord,
    files: Mapping[str, bytes],
    tables: Callable[[ModelFolder], dict[str, pa.Table]],
    card: str,
) -> ModelFolder:
    """`tables` is called once `files` are there, and only if a table is missing."""
    out = held.folder
    if earlier := ModelRecord.read_if_whole(out / MODEL_FILE):
        refuse_changes(out, earlier.source, record.source)
        record = record.model_copy(update={"format_version": earlier.format_version})
    folder = ModelFolder(out, record.model_copy(update={"stamp": record.identity}))
    table_names = [NEWS_FILE, UNTITLED_FILE, *([POPULARITY_FILE] if record.popularity_day else [])]
    wanted = [*files, *table_names]
    if earlier:
        wanted = [path for path in files if not _has_content(out / path, files[path])]
        wanted += [name for name in table_names if not folder.can_read(name)]
        note(
            f"Writing again what is missing or damaged in {out}: {', '.join(wanted)}"
            if wanted
            else f"{out} is exported already. Only its card is brought up to date."
        )

    MODEL.clear_partial_files(out)
    for path in files.keys() & wanted:
        (out / path).write(files[path])
    if set(wanted) - files.keys():
        for name, table in tables(folder).items():
            if name in wanted:
                folder.write(name, table)
    _write_card(out / CARD_FILE, card)
    held.confirm()
    if not predates_digests(earlier):
        folder.record.write(out / MODEL_FILE)
    return folder


def predates_digests(record: ModelRecord | None) -> bool:
    """Such a model is repaired in its own format, since an older release may be serving it."""
    return record is not None and not record.digests


def news_tables(
    folder: ModelFolder, news: pa.Table, first_views: pa.Array | pa.ChunkedArray
) -> dict[str, pa.Table]:
    """The articles with their vectors. A first view stands in for a date that is missing."""
    encoders, vectors = Encoders(folder, fastest_device()), []
    with Meter("Encoding titles", news.num_rows) as meter:
        for first in range(0, news.num_rows, _TITLES_AT_ONCE):
            some = news.slice(first, _TITLES_AT_ONCE).to_pydict()
            vectors.append(
                vector_column(encoders.news(*(some[role] for role in NEWS_ROLES[1:])).numpy())
            )
            meter.update(first + len(vectors[-1]))
    news = (
        news.drop_columns(["abstract", "published"])
        .append_column("vector", pa.chunked_array(vectors))
        .append_column("published", pc.coalesce(news["published"], first_views))
        .append_column("is_dated", pc.is_valid(news["published"]))
        .append_column("abstract", news["abstract"])
    )
    return {
        NEWS_FILE: news.filter(pc.is_valid(news["title"])),
        UNTITLED_FILE: news.filter(pc.is_null(news["title"])),
    }


def _has_content(file: Location, content: bytes) -> bool:
    return file.is_file() and file.read() == content


def _write_card(file: Location, card: str) -> None:
    # Older cards have no checksum line, so one that equals the new card counts as unedited.
    if is_edited_card(file) and file.read() != card.encode():
        note(f"{file} may have been edited, so it stays. Remove it to get a fresh card.")
    else:
        file.write(sealed_card(card).encode())

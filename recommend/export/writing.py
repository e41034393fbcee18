"""Filling a model's folder, with its card. A second export keeps what is sound, and mends the rest."""

import json
from collections.abc import Callable, Mapping

import pyarrow as pa
import pyarrow.compute as pc
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from bigfair.core.console import Meter, duration, note, points
from bigfair.core.errors import refuse_changes
from bigfair.core.hashing import digest_of
from bigfair.model.network import ManyVectorUserEncoder
from bigfair.model.popularity import AdaptiveMix
from bigfair.model.registry import build_network
from bigfair.model.stored import read_weights, stored_architecture
from bigfair.recommend.bulk import NEWS_ROLES
from bigfair.recommend.encoders import Encoders, fastest_device
from bigfair.signals import facts, totals
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.model import (
    CARD_FILE,
    FRONT_PAGE_FILE,
    MODEL,
    MODEL_FILE,
    NEWS_FILE,
    POPULARITY_FILE,
    UNTITLED_FILE,
    ModelFolder,
    ModelRecord,
    StoredFrontPage,
    is_edited_card,
    sealed_card,
    vector_column,
)
from bigfair.store.ownership import Claim
from bigfair.store.run import Run, Selection
from bigfair.store.tables import DELETED, TAGS_AND_DATA

EXPORTED = [*NEWS_ROLES, *TAGS_AND_DATA, "published", "withheld"]

_TITLES_AT_ONCE = 1_024

# No escaping: all that a user wrote goes into one indented block, as JSON.
CARDS = Environment(
    loader=PackageLoader(__package__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)

_HISTORIES = (0, 1, 3, 5, 10, 20, 50)


def write_model(
    held: Claim,
    record: ModelRecord,
    files: Mapping[str, bytes],
    news: pa.Table,
    first_views: pa.Array,
    card: str,
    front_page: Callable[[ModelFolder], StoredFrontPage] | None = None,
) -> ModelFolder:
    out, tables = held.folder, [NEWS_FILE, UNTITLED_FILE]
    folder = ModelFolder(out, record.model_copy(update={"stamp": record.identity}))
    wanted = [*files, *tables, FRONT_PAGE_FILE]
    if earlier := ModelRecord.read_if_whole(out / MODEL_FILE):
        refuse_changes(out, earlier.source, record.source)
        is_older = earlier.format_version < record.format_version
        wanted = [path for path in files if not _has_content(out / path, files[path])]
        wanted += [name for name in tables if is_older or not folder.can_read(name)]
        if front_page and _digest(out / FRONT_PAGE_FILE) != earlier.digests.get(
            FRONT_PAGE_FILE, ""
        ):
            wanted.append(FRONT_PAGE_FILE)
        note(
            f"Writing again what is missing, damaged or outdated in {out}: {', '.join(wanted)}"
            if wanted
            else f"{out} is exported already. Only its card is brought up to date."
        )

    MODEL.clear_partial_files(out)
    for path in files.keys() & wanted:
        (out / path).write(files[path])
    if set(wanted) & set(tables):  # Encoding reads the files above.
        for name, table in _news_tables(folder, news, first_views).items():
            if name in wanted:
                folder.write(name, table)
    if front_page:
        if FRONT_PAGE_FILE in wanted:  # It needs the vectors.
            (out / FRONT_PAGE_FILE).write(front_page(folder).to_bytes())
        digests = record.digests | {FRONT_PAGE_FILE: _digest(out / FRONT_PAGE_FILE)}
        folder = ModelFolder(out, folder.record.model_copy(update={"digests": digests}))
    _write_card(out / CARD_FILE, card)
    held.confirm()
    folder.record.write(out / MODEL_FILE)
    (out / POPULARITY_FILE).remove()
    return folder


def _news_tables(folder: ModelFolder, news: pa.Table, first_views: pa.Array) -> dict[str, pa.Table]:
    """The articles with their vectors. A first view stands in for a date that is missing."""
    encoders, vectors = Encoders(folder, fastest_device()), []
    with Meter("Encoding titles", news.num_rows) as meter:
        for first in range(0, news.num_rows, _TITLES_AT_ONCE):
            some = news.slice(first, _TITLES_AT_ONCE).to_pydict()
            vectors.append(
                vector_column(encoders.news(*(some[role] for role in NEWS_ROLES[1:])).numpy())
            )
            meter.update(first + len(vectors[-1]))
    is_listed = pc.and_(pc.is_valid(news["title"]), pc.is_null(news["withheld"]))
    is_deleted = pc.match_substring(news["withheld"], DELETED).fill_null(False)
    news = (
        news.drop_columns(["abstract", "published", "withheld", *TAGS_AND_DATA])
        .append_column("vector", pa.chunked_array(vectors))
        .append_column("published", pc.coalesce(news["published"], first_views))
        .append_column("is_dated", pc.is_valid(news["published"]))
        .append_column("abstract", news["abstract"])
        .append_column("tags", news["tags"])
        .append_column("data", news["data"])
    )
    return {
        NEWS_FILE: news.filter(is_listed),
        UNTITLED_FILE: news.filter(pc.invert(pc.or_(is_listed, is_deleted))),
    }


def _digest(file: Location) -> str | None:
    return digest_of(file.read()) if file.is_file() else None


def _has_content(file: Location, content: bytes) -> bool:
    return file.is_file() and file.read() == content


def _write_card(file: Location, card: str) -> None:
    # Older cards have no checksum line, so one that equals the new card counts as unedited.
    if is_edited_card(file) and file.read() != card.encode():
        note(f"{file} may have been edited, so it stays. Remove it to get a fresh card.")
    else:
        file.write(sealed_card(card).encode())


def model_card(
    record: ModelRecord, run: Run, step: int, dataset: Dataset, cold_threshold: int | None
) -> str:
    architecture = stored_architecture(run.record.architecture)
    network = build_network(architecture, dropout=0.0).requires_grad_(False)
    network.load_state_dict(read_weights(run.weights(step)))
    threshold = dataset.manifest.cold_threshold if cold_threshold is None else cold_threshold
    validated = Selection(cold_threshold=cold_threshold).validated(run, step)
    results = {"Validation": [validated.overall, validated.heavy, validated.cold]}
    tested = run.scores(dataset.identity("test"), step)
    if dataset.has_labels("test") and tested.is_complete():
        results["Test"] = list(tested.aucs(threshold).values())
    caveats, mixing, delay = [*dataset.manifest.caveats, *run.record.notes], {}, None
    if run.uses_popularity:
        delay = duration(dataset.require_popularity().delay_seconds)
        caveats.append(dataset.popularity_caveat("test" if "Test" in results else "valid"))
    if network.popularity:
        weights = network.popularity.weights(torch.tensor(_HISTORIES)).tolist()
        mixing = dict(zip(_HISTORIES, weights, strict=True))
    trust = []
    if isinstance(network.popularity, AdaptiveMix):
        trust = network.popularity.trust(torch.tensor(_HISTORIES)).tolist()
    settings = {"run": run.location.name, "checkpoint": step} | record.settings
    return CARDS.get_template("card.md.jinja").render(
        size=network.news.size,
        threshold=threshold,
        results={split: [points(auc) for auc in aucs] for split, aucs in results.items()},
        caveats=caveats,
        mixing=mixing,
        trust=trust,
        has_many_interests=isinstance(network.user, ManyVectorUserEncoder),
        day=record.popularity_day,
        delay=delay,
        weighs_views=record.view_weights is not None,
        facts=facts,
        totals=totals,
        ranker=run.forests() if run.has_ranker else None,
        blend=run.blends(step).whole if run.has_ranker else None,
        settings=json.dumps(settings, indent=1).splitlines(),
    )

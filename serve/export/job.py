"""`export`: one checkpoint of a run, and its dataset's news, as a folder that stands alone."""

from dataclasses import asdict
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import Meter, note
from bigfair.core.errors import refuse_changes
from bigfair.core.hashing import digest_of
from bigfair.model.registry import find_model
from bigfair.model.stored import read_weights, stored_architecture
from bigfair.ranker.columns import audiences_of
from bigfair.serve.bulk import NEWS_ROLES
from bigfair.serve.export.card import model_card, write_card
from bigfair.serve.export.counts import counter_state, midnight_counts, next_day
from bigfair.serve.export.merging import merged_architecture, merged_files
from bigfair.serve.ranking.encoders import Encoders, fastest_device, read_tokenizer
from bigfair.signals.stored import first_views
from bigfair.signals.totals import USUAL_DELAY_SECONDS
from bigfair.store import Dataset
from bigfair.store.id_maps import IdMap
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, SPLITS
from bigfair.store.model import (
    CARD_FILE,
    COUNTER_FILE,
    MODEL,
    MODEL_FILE,
    NEWS_FILE,
    POPULARITY_FILE,
    RANKER_FILE,
    UNTITLED_FILE,
    WEIGHTS_FILE,
    ModelFolder,
    ModelRecord,
    vector_column,
)
from bigfair.store.run import FROZEN_FILE, TOKENIZER_FILE, Run
from bigfair.store.tables import TIME

_TITLES_AT_ONCE = 1_024
_PATHS = ("glove", "init_from", "deepspeed_config", "cache_folder")  # of the machine that trained


def export_model(
    run: Run, step: int, dataset: Dataset, out: Location, cold_threshold: int | None
) -> ModelFolder:
    """Exporting again keeps what is sound, mends what is not, and brings the card up to date."""
    find_model(run.record.settings["model"])
    with MODEL.claim(out, [run.location, dataset.location]) as held:
        copies = _copies(run, step)
        earlier = ModelRecord.read_if_whole(out / MODEL_FILE)
        # A model of an earlier release is mended as it was, since that release may be serving it.
        is_older = earlier is not None and not earlier.digests
        if run.uses_popularity and not is_older:
            audiences = audiences_of(run.forests().vocabulary) if run.has_ranker else []
            copies[COUNTER_FILE] = counter_state(dataset, audiences)
        folder = ModelFolder(out, _record(run, step, dataset, copies, cold_threshold))
        card = model_card(folder.record, run, step, dataset, cold_threshold)
        if earlier:
            version = {"format_version": earlier.format_version}
            folder = ModelFolder(out, folder.record.model_copy(update=version))
            refuse_changes(out, earlier.source, folder.record.source)
            wanted = _damaged(folder, copies)
            note(
                f"Writing again what is missing or damaged in {out}: {', '.join(wanted)}"
                if wanted
                else f"{out} is exported already. Only its card is brought up to date."
            )
        else:
            wanted = [*copies, *_table_names(folder)]
        news = dataset.read_news([*NEWS_ROLES, "published"]) if wanted else None

        MODEL.clear_partial_files(out)
        for path in copies.keys() & wanted:
            (out / path).write(copies[path])
        if news is not None and set(wanted) - copies.keys():
            for name, table in _tables(folder, dataset, news).items():
                if name in wanted:
                    folder.write(name, table)
        write_card(out / CARD_FILE, card)
        held.confirm()
        if not is_older:
            folder.record.write(out / MODEL_FILE)
    return folder


def _record(
    run: Run, step: int, dataset: Dataset, copies: dict[str, bytes], cold_threshold: int | None
) -> ModelRecord:
    manifest = dataset.manifest
    record = ModelRecord(
        source={
            "checkpoint": step,
            "weights": digest_of(run.weights(step).read()),
            "dataset": dataset.identity(*SPLITS),
            **({"ranker": digest_of(copies[RANKER_FILE])} if run.has_ranker else {}),
        },
        settings={name: value for name, value in run.record.settings.items() if name not in _PATHS},
        architecture=asdict(merged_architecture(stored_architecture(run.record.architecture))),
        maps=run.record.maps,
        popularity_day=EPOCH + timedelta(next_day(dataset)) if run.uses_popularity else None,
        popularity_delay_seconds=(
            manifest.popularity.delay_seconds if manifest.popularity else USUAL_DELAY_SECONDS
        ),
        signals=run.record.signals,
        cold_threshold=manifest.cold_threshold if cold_threshold is None else cold_threshold,
        digests={path: digest_of(content) for path, content in copies.items()},
    )
    return record.model_copy(update={"stamp": record.identity})


def _copies(run: Run, step: int) -> dict[str, bytes]:
    """The files that a model takes from its run, which must not pass damage on."""
    sources = {WEIGHTS_FILE: run.weights(step), TOKENIZER_FILE: run.location / TOKENIZER_FILE}
    read_weights(run.weights(step))
    read_tokenizer(run.location / TOKENIZER_FILE)
    architecture = stored_architecture(run.record.architecture)
    if architecture.has_fixed_weights:
        sources[FROZEN_FILE] = run.location / FROZEN_FILE
        read_weights(run.location / FROZEN_FILE)
    for file in run.record.maps.values():
        sources[file.path] = run.location / file.path
        IdMap.read(run.location, file)
    merged = merged_files(architecture, sources) if architecture.lora_rank else {}
    copies = {path: merged.get(path) or file.read() for path, file in sources.items()}
    if ranker := run.ranker(step):
        copies[RANKER_FILE] = ranker.model_dump_json(indent=1).encode()
    return copies


def _table_names(folder: ModelFolder) -> list[str]:
    return [NEWS_FILE, UNTITLED_FILE, *([POPULARITY_FILE] if folder.record.popularity_day else [])]


def _damaged(folder: ModelFolder, copies: dict[str, bytes]) -> list[str]:
    def is_sound(path: str) -> bool:
        file = folder.location / path
        return file.is_file() and file.read() == copies[path]

    unreadable_tables = [name for name in _table_names(folder) if not folder.can_read(name)]
    return [path for path in copies if not is_sound(path)] + unreadable_tables


def _tables(folder: ModelFolder, dataset: Dataset, news: pa.Table) -> dict[str, pa.Table]:
    encoders, vectors = Encoders(folder, fastest_device()), []
    with Meter("Encoding titles", news.num_rows) as meter:
        for first in range(0, news.num_rows, _TITLES_AT_ONCE):
            some = news.slice(first, _TITLES_AT_ONCE).to_pydict()
            vectors.append(
                vector_column(encoders.news(*(some[role] for role in NEWS_ROLES[1:])).numpy())
            )
            meter.update(first + len(vectors[-1]))
    seen = first_views(dataset, news.num_rows).cast(TIME)
    news = (
        news.drop_columns(["abstract", "published"])
        .append_column("vector", pa.chunked_array(vectors))
        .append_column("published", pc.coalesce(news["published"], seen))
        .append_column("is_dated", pc.is_valid(news["published"]))
        .append_column("abstract", news["abstract"])
    )
    tables = {
        NEWS_FILE: news.filter(pc.is_valid(news["title"])),
        UNTITLED_FILE: news.filter(pc.is_null(news["title"])),
    }
    if folder.record.popularity_day:
        tables[POPULARITY_FILE] = midnight_counts(dataset, news["news_id"])
    return tables

"""`export`: one checkpoint of a run, and its dataset's news, as a folder that stands alone."""

from dataclasses import asdict
from datetime import timedelta
from functools import partial

import pyarrow as pa

from bigfair.core.hashing import digest_of
from bigfair.model.registry import find_model
from bigfair.model.stored import read_weights, stored_architecture
from bigfair.ranker.columns import audiences_of
from bigfair.serve.bulk import NEWS_ROLES
from bigfair.serve.export.card import model_card
from bigfair.serve.export.counts import counter_state, midnight_counts, next_day
from bigfair.serve.export.merging import merged_architecture, merged_files
from bigfair.serve.export.writing import is_of_first_releases, news_tables, write_model
from bigfair.serve.ranking.encoders import read_tokenizer
from bigfair.signals.stored import first_views
from bigfair.signals.totals import USUAL_DELAY_SECONDS
from bigfair.store import Dataset
from bigfair.store.id_maps import IdMap
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, SPLITS
from bigfair.store.model import (
    COUNTER_FILE,
    MODEL,
    MODEL_FILE,
    POPULARITY_FILE,
    RANKER_FILE,
    WEIGHTS_FILE,
    ModelFolder,
    ModelRecord,
)
from bigfair.store.run import FROZEN_FILE, TOKENIZER_FILE, Run
from bigfair.store.tables import TIME

_PATHS = ("glove", "init_from", "deepspeed_config", "cache_folder")  # of the machine that trained


def export_model(
    run: Run, step: int, dataset: Dataset, out: Location, cold_threshold: int | None
) -> ModelFolder:
    find_model(run.record.settings["model"])
    with MODEL.claim(out, [run.location, dataset.location]) as held:
        copies = _copies(run, step)
        earlier = ModelRecord.read_if_whole(out / MODEL_FILE)
        if run.uses_popularity and not is_of_first_releases(earlier):
            audiences = audiences_of(run.forests().vocabulary) if run.has_ranker else []
            copies[COUNTER_FILE] = counter_state(dataset, audiences)
        record = _record(run, step, dataset, copies, cold_threshold)
        card = model_card(record, run, step, dataset, cold_threshold)
        news = dataset.read_news([*NEWS_ROLES, "published"])
        return write_model(held, record, copies, partial(_tables, dataset, news), card)


def _record(
    run: Run, step: int, dataset: Dataset, copies: dict[str, bytes], cold_threshold: int | None
) -> ModelRecord:
    manifest = dataset.manifest
    return ModelRecord(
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
        view_weights=dataset.view_weights if run.uses_popularity else None,
        signals=run.record.signals,
        cold_threshold=manifest.cold_threshold if cold_threshold is None else cold_threshold,
        digests={path: digest_of(content) for path, content in copies.items()},
    )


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


def _tables(dataset: Dataset, news: pa.Table, folder: ModelFolder) -> dict[str, pa.Table]:
    tables = news_tables(folder, news, first_views(dataset, news.num_rows).cast(TIME))
    if folder.record.popularity_day:
        tables[POPULARITY_FILE] = midnight_counts(dataset, news["news_id"])
    return tables

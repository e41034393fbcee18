"""`export`: one checkpoint of a run, and its dataset's news, as a folder that stands alone."""

import hashlib
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import Meter, note
from bigfair.core.errors import refuse_changes, unreadable
from bigfair.core.popularity import CLICK, VIEW
from bigfair.model.registry import find_model
from bigfair.serve.card import model_card
from bigfair.serve.counts import COUNT_ROLES
from bigfair.serve.encoders import Encoders, fastest_device
from bigfair.serve.folder import (
    CARD_FILE,
    MODEL_FILE,
    NEWS_FILE,
    OWN_NAMES,
    POPULARITY_FILE,
    UNTITLED_FILE,
    WEIGHTS_FILE,
    ModelFolder,
    ModelRecord,
    vector_column,
)
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.lock import claim, refuse_foreign
from bigfair.store.manifest import EPOCH, SPLITS
from bigfair.store.popularity import at_midnight, recent_totals
from bigfair.store.run import FROZEN_FILE, TOKENIZER_FILE, Run

_TITLES_AT_ONCE = 1_024
_PATHS = ("glove", "init_from", "deepspeed_config", "cache_folder")  # of the machine that trained


def export_model(run: Run, step: int, dataset: Dataset, out: Location) -> ModelFolder:
    find_model(run.record.settings["model"])
    folder = ModelFolder(out, _record(run, step, dataset))
    if not (exists := out.is_folder() and (out / MODEL_FILE).is_file()):
        refuse_foreign(out, OWN_NAMES, "model")
    with claim(out) as held:
        if exists:
            refuse_changes(out, ModelFolder.open(out).record.source, folder.record.source)
            note(f"{out} is exported already. Only its card is brought up to date.")
        else:
            out.remove_partial_files()
            _copy_model(run, step, out)
            _write_news(folder, dataset)
        (out / CARD_FILE).write(model_card(folder.record, run, step, dataset).encode())
        held.confirm()
        folder.record.write(out / MODEL_FILE)
    return folder


def _record(run: Run, step: int, dataset: Dataset) -> ModelRecord:
    day = _next_day(dataset) if run.uses_popularity else None
    return ModelRecord(
        source={
            "checkpoint": step,
            "weights": hashlib.sha256(_content(run.weights(step))).hexdigest()[:16],
            "dataset": dataset.identity(*SPLITS),
        },
        settings={name: value for name, value in run.record.settings.items() if name not in _PATHS},
        architecture=run.record.architecture,
        maps=run.record.maps,
        popularity_day=None if day is None else EPOCH + timedelta(day),
    )


def _next_day(dataset: Dataset) -> int:
    return max(dataset.require_popularity().days) + 1


def _content(file: Location) -> bytes:
    try:
        return file.read()
    except FileNotFoundError as error:
        raise unreadable(file, error) from error


def _copy_model(run: Run, step: int, out: Location) -> None:
    (out / WEIGHTS_FILE).write(_content(run.weights(step)))
    frozen = [FROZEN_FILE] if (run.location / FROZEN_FILE).is_file() else []
    for path in (TOKENIZER_FILE, *frozen, *(file.path for file in run.record.maps.values())):
        (out / path).write(_content(run.location / path))


def _write_news(folder: ModelFolder, dataset: Dataset) -> None:
    news = dataset.news().to_table(["news_id", "title", "category"])
    encoders, vectors = Encoders(folder, fastest_device()), []
    with Meter("Encoding titles", news.num_rows) as meter:
        for first in range(0, news.num_rows, _TITLES_AT_ONCE):
            some = news.slice(first, _TITLES_AT_ONCE).to_pydict()
            vectors.append(vector_column(encoders.news(some["title"], some["category"]).numpy()))
            meter.update(first + len(vectors[-1]))
    news = news.append_column("vector", pa.chunked_array(vectors))
    folder.write(NEWS_FILE, news.filter(pc.is_valid(news["title"])))
    folder.write(UNTITLED_FILE, news.filter(pc.is_null(news["title"])))
    if folder.record.popularity_day:
        folder.write(POPULARITY_FILE, _latest_counts(dataset, news["news_id"]))


def _latest_counts(dataset: Dataset, ids: pa.ChunkedArray) -> pa.Table:
    totals = recent_totals(dataset.location, dataset.require_popularity().days, _next_day(dataset))
    sums, first_minute = at_midnight(totals, len(ids))
    seen = np.flatnonzero(first_minute < 0)
    figures = sums[seen, CLICK], sums[seen, VIEW], -first_minute[seen] / 60
    return pa.table([ids.take(seen), *figures], list(COUNT_ROLES))

"""`export`: one checkpoint of a run, and its dataset's news, as a folder that stands alone.

A second export into the same folder keeps what is sound, and mends the rest.
"""

import json
from dataclasses import asdict, replace
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from safetensors.numpy import save as save_arrays
from safetensors.torch import save

from bigfair.core.console import Meter, duration, note, points
from bigfair.core.errors import InputError, refuse_changes
from bigfair.core.hashing import digest_of, keys_of
from bigfair.model.backbones.stock import StockHalf, merge_adapters
from bigfair.model.encoders import MinerUserEncoder
from bigfair.model.network import AdaptiveMix, Architecture, Weights
from bigfair.model.registry import build_network, find_model
from bigfair.model.stored import (
    fixed_weights,
    fixed_weights_as_stored,
    read_weights,
    stored_architecture,
    trained_network,
)
from bigfair.recommend.bulk import NEWS_ROLES
from bigfair.recommend.model import Encoders, fastest_device, read_tokenizer
from bigfair.recommend.ranker.columns import audiences_of
from bigfair.recommend.recommender import Recommender
from bigfair.recommend.replay import learn_front_page
from bigfair.signals import facts, totals
from bigfair.signals.live.tallies import tallies_of
from bigfair.signals.reports import first_views, last_day_reached
from bigfair.signals.totals import REMEMBERED_DAYS, USUAL_DELAY_SECONDS
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, SPLITS
from bigfair.store.model import (
    CARD_FILE,
    COUNTER_FILE,
    FRONT_PAGE_FILE,
    MODEL,
    MODEL_FILE,
    NEWS_FILE,
    POPULARITY_FILE,
    RANKER_FILE,
    UNTITLED_FILE,
    WEIGHTS_FILE,
    ModelFolder,
    ModelRecord,
    is_edited_card,
    sealed_card,
)
from bigfair.store.ownership import Claim
from bigfair.store.run import FROZEN_FILE, NO_SIGNALS, TOKENIZER_FILE, IdMap, Run, Selection
from bigfair.store.tables import DELETED, TAGS_AND_DATA, TIME

EXPORTED = [*NEWS_ROLES, *TAGS_AND_DATA, "published", "withheld"]
# No escaping: all that a user wrote goes into one indented block, as JSON.
CARDS = Environment(
    loader=PackageLoader(__package__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)

_PATHS = ("glove", "init_from", "deepspeed_config", "cache_folder")  # of the machine that trained
_TITLES_AT_ONCE = 1_024
_HISTORIES_ON_THE_CARD = (0, 1, 3, 5, 10, 20, 50)


def export_model(
    run: Run, step: int, dataset: Dataset, out: Location, cold_threshold: int | None
) -> ModelFolder:
    find_model(run.record.settings["model"])
    with MODEL.claim(out, [run.location, dataset.location]) as held:
        manifest, files = dataset.manifest, _files_of(run, step)
        counts, day_after = manifest.popularity, None
        if run.uses_popularity or counts:  # A front page reads the counts too.
            last_day = max(dataset.require_popularity().days)
            files[COUNTER_FILE] = _counter_state(run, dataset, last_day)
            day_after = EPOCH + timedelta(last_day + 1)
        architecture = stored_architecture(run.record.architecture)
        if architecture.lora_rank:  # Once merged, the whole backbone is frozen.
            architecture = replace(architecture, trainable_layers=0, lora_rank=0)
        record = ModelRecord(
            source={
                "checkpoint": step,
                "weights": digest_of(run.weights(step).read()),
                "dataset": dataset.identity(*SPLITS),
                **({"ranker": digest_of(files[RANKER_FILE])} if run.has_ranker else {}),
            },
            settings={n: value for n, value in run.record.settings.items() if n not in _PATHS},
            architecture=asdict(architecture),
            maps=run.record.maps,
            popularity_day=day_after,
            popularity_delay_seconds=counts.delay_seconds if counts else USUAL_DELAY_SECONDS,
            view_weights=dataset.view_weights if counts else None,
            signals=run.record.signals,
            cold_threshold=manifest.cold_threshold if cold_threshold is None else cold_threshold,
            digests={path: digest_of(content) for path, content in files.items()},
        )
        card = _card(record, run, dataset, Selection(cold_threshold=cold_threshold))
        return write_model(held, record, files, dataset.read_news(EXPORTED), card, dataset)


def _files_of(run: Run, step: int) -> dict[str, bytes]:
    """The files that a model takes from its run. Each is parsed first, so a damaged one is refused."""
    architecture, folder = stored_architecture(run.record.architecture), run.location
    weights = read_weights(run.weights(step))
    read_tokenizer(folder / TOKENIZER_FILE)
    files = {WEIGHTS_FILE: run.weights(step).read()}
    files[TOKENIZER_FILE] = (folder / TOKENIZER_FILE).read()
    if architecture.lora_rank:
        files |= _merged(architecture, weights, fixed_weights(architecture, folder / FROZEN_FILE))
    elif architecture.has_fixed_weights:
        read_weights(folder / FROZEN_FILE)
        files[FROZEN_FILE] = (folder / FROZEN_FILE).read()
    for file in run.record.maps.values():
        IdMap.read(folder, file)
        files[file.path] = (folder / file.path).read()
    if ranker := run.ranker(step):
        files[RANKER_FILE] = ranker.model_dump_json(indent=1).encode()
    return files


def _merged(architecture: Architecture, weights: Weights, fixed: Weights) -> dict[str, bytes]:
    """Both files of weights, with LoRA's adapters merged in, so that serving needs no peft."""
    network = trained_network(architecture, weights, fixed)
    adapted = [each for each in network.named_modules() if isinstance(each[1], StockHalf)]
    if len(adapted) != 1:
        raise InputError(
            f"{architecture.model} adapts its backbone in several ways, which cannot be merged."
        )
    [(path, half)] = adapted
    merge_adapters(half)
    network.set_submodule(path, half.standardizer)
    frozen = fixed_weights_as_stored(fixed | half.pretrained())
    return {WEIGHTS_FILE: save(network.state_dict()), FROZEN_FILE: frozen}


def _counter_state(run: Run, dataset: Dataset, last_day: int) -> bytes:
    """Counts by the minute from the last day on, and by the day for the two weeks before it.

    The second week lets a test day be replayed with the seven days before it.
    """
    keys = keys_of(dataset.read_news(["news_id"])["news_id"].to_pylist())
    audiences = audiences_of(run.forests().vocabulary if run.has_ranker else NO_SIGNALS)
    by_day = range(last_day - 2 * REMEMBERED_DAYS, last_day)
    by_minute = range(last_day, last_day_reached(dataset) + 1)
    return save_arrays(tallies_of(dataset, keys, audiences, by_day, by_minute).to_arrays())


def _card(record: ModelRecord, run: Run, dataset: Dataset, selection: Selection) -> str:
    step, histories = record.source["checkpoint"], torch.tensor(_HISTORIES_ON_THE_CARD)
    network = build_network(stored_architecture(run.record.architecture), dropout=0.0)
    network.requires_grad_(False).load_state_dict(read_weights(run.weights(step)))
    validated, mix = selection.validated(run, step), network.popularity
    results = {"Validation": [validated.overall, validated.heavy, validated.cold]}
    tested = run.scores(dataset.identity("test"), step)
    if dataset.has_labels("test") and tested.is_complete():
        results["Test"] = list(tested.aucs(record.cold_threshold).values())
    caveats = [*dataset.manifest.caveats, *run.record.notes]
    if run.uses_popularity:
        caveats.append(dataset.popularity_caveat("test" if "Test" in results else "valid"))
    settings = {"run": run.location.name, "checkpoint": step} | record.settings
    return CARDS.get_template("card.md.jinja").render(
        record=record,
        size=network.news.size,
        results={split: [points(auc) for auc in aucs] for split, aucs in results.items()},
        caveats=caveats,
        histories=_HISTORIES_ON_THE_CARD,
        mixing=mix.weights(histories).tolist() if mix else [],
        trust=mix.trust(histories).tolist() if isinstance(mix, AdaptiveMix) else [],
        has_many_interests=isinstance(network.user, MinerUserEncoder),
        delay=duration(record.popularity_delay_seconds) if run.uses_popularity else None,
        facts=facts,
        totals=totals,
        ranker=run.ranker(step),
        settings=json.dumps(settings, indent=1).splitlines(),
    )


def write_model(
    held: Claim,
    record: ModelRecord,
    files: dict[str, bytes],
    news: pa.Table,
    card: str,
    dataset: Dataset | None = None,
) -> ModelFolder:
    """A dataset teaches the front page, and its first views stand in for dates that are missing."""
    out, tables, page = held.folder, [NEWS_FILE, UNTITLED_FILE], held.folder / FRONT_PAGE_FILE
    folder = ModelFolder(out, record.model_copy(update={"stamp": record.identity}))
    wanted = [*files, *tables, FRONT_PAGE_FILE]
    if earlier := ModelRecord.read_if_whole(out / MODEL_FILE):
        refuse_changes(out, earlier.source, record.source)
        is_older = earlier.format_version < record.format_version
        wanted = [path for path in files if _digest(out / path) != record.digests[path]]
        wanted += [name for name in tables if is_older or not folder.can_read(name)]
        if dataset and _digest(page) != earlier.digests.get(FRONT_PAGE_FILE):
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
        for name, table in _news_tables(folder, news, dataset).items():
            if name in wanted:
                folder.write(name, table)
    if dataset:
        if FRONT_PAGE_FILE in wanted:  # It needs the vectors.
            page.write(learn_front_page(Recommender(folder), dataset).to_bytes())
        folder.record.digests[FRONT_PAGE_FILE] = _digest(page)
    # Older cards have no checksum line, so one that equals the new card counts as unedited.
    if is_edited_card(file := out / CARD_FILE) and file.read() != card.encode():
        note(f"{file} may have been edited, so it stays. Remove it to get a fresh card.")
    else:
        file.write(sealed_card(card).encode())
    held.confirm()
    folder.record.write(out / MODEL_FILE)
    (out / POPULARITY_FILE).remove()
    return folder


def _news_tables(
    folder: ModelFolder, news: pa.Table, dataset: Dataset | None
) -> dict[str, pa.Table]:
    encoders, vectors, dates = Encoders(folder, fastest_device()), [], news["published"]
    with Meter("Encoding titles", len(news)) as meter:
        for first in range(0, len(news), _TITLES_AT_ONCE):
            vectors.append(encoders.vector_column(news.slice(first, _TITLES_AT_ONCE)))
            meter.update(first + len(vectors[-1]))
    is_listed = pc.and_(pc.is_valid(news["title"]), pc.is_null(news["withheld"]))
    is_deleted = pc.match_substring(news["withheld"], DELETED).fill_null(False)
    seen = first_views(dataset, len(news)).cast(TIME) if dataset else dates
    table = (
        news.select(["news_id", "title", "category"])
        .append_column("vector", pa.chunked_array(vectors))
        .append_column("published", pc.coalesce(dates, seen))
        .append_column("is_dated", pc.is_valid(dates))
    )
    for name in ("abstract", *TAGS_AND_DATA):
        table = table.append_column(name, news[name])
    is_kept_apart = pc.invert(pc.or_(is_listed, is_deleted))
    return {NEWS_FILE: table.filter(is_listed), UNTITLED_FILE: table.filter(is_kept_apart)}


def _digest(file: Location) -> str:
    return digest_of(file.read()) if file.is_file() else "missing"

"""`export`: one checkpoint of a run, and its dataset's news, as a folder that stands alone."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from datetime import timedelta

from safetensors.numpy import save as save_arrays
from safetensors.torch import save

from bigfair.core.errors import InputError
from bigfair.core.hashing import digest_of, keys_of
from bigfair.model.architecture import Architecture
from bigfair.model.backbones.lora import merge_adapters
from bigfair.model.backbones.stock import StockHalf
from bigfair.model.registry import find_model
from bigfair.model.stored import (
    fixed_weights,
    fixed_weights_as_stored,
    read_weights,
    stored_architecture,
    trained_network,
)
from bigfair.recommend.encoders import read_tokenizer
from bigfair.recommend.export.front_page import learn_front_page
from bigfair.recommend.export.writing import EXPORTED, model_card, write_model
from bigfair.recommend.ranker.columns import audiences_of
from bigfair.recommend.recommender import Recommender
from bigfair.signals.live.tallies import tallies_of
from bigfair.signals.stored import first_views, last_day_reached
from bigfair.signals.totals import REMEMBERED_DAYS, USUAL_DELAY_SECONDS
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, SPLITS
from bigfair.store.model import (
    COUNTER_FILE,
    MODEL,
    RANKER_FILE,
    WEIGHTS_FILE,
    ModelFolder,
    ModelRecord,
    StoredFrontPage,
)
from bigfair.store.run import FROZEN_FILE, NO_SIGNALS, TOKENIZER_FILE, IdMap, Run
from bigfair.store.tables import TIME

_PATHS = ("glove", "init_from", "deepspeed_config", "cache_folder")  # of the machine that trained


def export_model(
    run: Run, step: int, dataset: Dataset, out: Location, cold_threshold: int | None
) -> ModelFolder:
    find_model(run.record.settings["model"])
    with MODEL.claim(out, [run.location, dataset.location]) as held:
        copies = _copies(run, step)
        if run.uses_popularity or dataset.manifest.popularity:  # A front page reads them too.
            audiences = audiences_of(run.forests().vocabulary if run.has_ranker else NO_SIGNALS)
            copies[COUNTER_FILE] = _counter_state(dataset, audiences)
        record = _record(run, step, dataset, copies, cold_threshold)
        card = model_card(record, run, step, dataset, cold_threshold)
        news = dataset.read_news(EXPORTED)
        dates = first_views(dataset, news.num_rows).cast(TIME)

        def front_page(model: ModelFolder) -> StoredFrontPage:
            has_refit = bool(run.record.settings.get("refit"))
            return learn_front_page(Recommender(model), dataset, has_refit)

        return write_model(held, record, copies, news, dates, card, front_page)


def _record(
    run: Run, step: int, dataset: Dataset, copies: dict[str, bytes], cold_threshold: int | None
) -> ModelRecord:
    manifest, architecture = dataset.manifest, stored_architecture(run.record.architecture)
    if architecture.lora_rank:  # Once merged, the whole backbone is frozen.
        architecture = replace(architecture, trainable_layers=0, lora_rank=0)
    return ModelRecord(
        source={
            "checkpoint": step,
            "weights": digest_of(run.weights(step).read()),
            "dataset": dataset.identity(*SPLITS),
            **({"ranker": digest_of(copies[RANKER_FILE])} if run.has_ranker else {}),
        },
        settings={name: value for name, value in run.record.settings.items() if name not in _PATHS},
        architecture=asdict(architecture),
        maps=run.record.maps,
        popularity_day=EPOCH + timedelta(_next_day(dataset)) if COUNTER_FILE in copies else None,
        popularity_delay_seconds=(
            manifest.popularity.delay_seconds if manifest.popularity else USUAL_DELAY_SECONDS
        ),
        view_weights=dataset.view_weights if COUNTER_FILE in copies else None,
        signals=run.record.signals,
        cold_threshold=manifest.cold_threshold if cold_threshold is None else cold_threshold,
        digests={path: digest_of(content) for path, content in copies.items()},
    )


def _copies(run: Run, step: int) -> dict[str, bytes]:
    """The files that a model takes from its run. Each is parsed first, so a damaged one is refused."""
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
    merged = _merged_files(architecture, sources) if architecture.lora_rank else {}
    copies = {path: merged.get(path) or file.read() for path, file in sources.items()}
    if ranker := run.ranker(step):
        copies[RANKER_FILE] = ranker.model_dump_json(indent=1).encode()
    return copies


def _merged_files(architecture: Architecture, of_run: Mapping[str, Location]) -> dict[str, bytes]:
    """Both files of weights, with LoRA's adapters merged in, so that serving needs no peft."""
    fixed = fixed_weights(architecture, of_run[FROZEN_FILE])
    network = trained_network(architecture, read_weights(of_run[WEIGHTS_FILE]), fixed)
    adapted = [each for each in network.named_modules() if isinstance(each[1], StockHalf)]
    if len(adapted) != 1:
        raise InputError(
            f"{architecture.model} adapts its backbone in several ways, which cannot be merged."
        )
    [(path, half)] = adapted
    merge_adapters(half)
    network.set_submodule(path, half.standardizer)
    return {
        WEIGHTS_FILE: save(network.state_dict()),
        FROZEN_FILE: fixed_weights_as_stored(fixed | half.pretrained()),
    }


def _next_day(dataset: Dataset) -> int:
    return max(dataset.require_popularity().days) + 1


def _counter_state(dataset: Dataset, audiences: Collection[int]) -> bytes:
    """Counts by the minute from the last day on, and by the day for the two weeks before it.

    The second week lets a test day be replayed with the seven days before it.
    """
    keys = keys_of(dataset.read_news(["news_id"])["news_id"].to_pylist())
    last = _next_day(dataset) - 1
    by_day, by_minute = (
        range(last - 2 * REMEMBERED_DAYS, last),
        range(last, last_day_reached(dataset) + 1),
    )
    return save_arrays(tallies_of(dataset, keys, audiences, by_day, by_minute).to_arrays())

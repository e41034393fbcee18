"""A stored run as a job needs it: its settings, its model, and its dataset's titles."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError, refuse_changes
from bigfair.core.ragged import Array
from bigfair.model.backbones import Half, halves_in
from bigfair.model.kernels import use_kernels_for
from bigfair.model.network import Architecture, Weights
from bigfair.model.registry import code_of
from bigfair.model.stored import (
    fixed_weights,
    frozen_layers,
    in_precision,
    stored_architecture,
    trained_network,
)
from bigfair.model.titles import Titles
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.migrations import retired_recipe
from bigfair.store.run import FROZEN_FILE, DatasetVersion, IdMap, Run, RunRecord
from bigfair.train.distributed.devices import DTYPES
from bigfair.train.presets import settings_of
from bigfair.train.settings import TrainSettings


def architecture_of(run: Run) -> Architecture:
    return stored_architecture(run.record.architecture)


def refuse_other_settings(run: Run, settings: TrainSettings) -> None:
    stored = settings_of(run)
    if settings.ranker and stored.popularity:  # A ranker's run adds the mix by itself.
        settings = replace(settings, popularity=True)
    if settings.fewest_steps and stored.batch_size < settings.batch_size:
        settings = settings.at_batch(stored.batch_size)
    refuse_changes(run.location, stored.defining(), settings.defining())


def code_for(settings: TrainSettings) -> dict[str, str]:
    return code_of(settings.model, settings.student, settings.loss_terms)


def edited_parts(record: RunRecord, settings: TrainSettings) -> list[str]:
    """Those of plugins, whose code is not what the run began with."""
    began = record.code  # Release 0.3 recorded none, and its runs may still resume.
    return [part for part, code in code_for(settings).items() if began.get(part, code) != code]


def load_fixed(run: Run, device: torch.device, dtype: torch.dtype) -> tuple[Weights, Half | None]:
    """The weights that never change, and the backbone's frozen half if it has one."""
    architecture = architecture_of(run)
    fixed = fixed_weights(architecture, run.location / FROZEN_FILE, device, dtype)
    if frozen := frozen_layers(architecture, fixed, dtype):
        use_kernels_for(device, frozen)
    return fixed, frozen


def titles_for(run: Run, dataset: Dataset) -> Titles:
    table = dataset.token_table(run.record.tokenizer_fingerprint, str(run.location))
    reads_abstracts = architecture_of(run).reads_abstracts
    if reads_abstracts and not dataset.has_abstracts:
        warn(f"{run.location} reads abstracts, but {dataset.location} has only titles to give it.")
    numbers = None
    if categories := IdMap.of(run, "categories"):
        numbers = categories.numbers(dataset.read_news(["category"])["category"])
    return Titles.of(dataset.tokens(table, reads_abstracts), numbers)


def reopen_run(location: Location, dataset: Dataset, settings: TrainSettings) -> Run:
    """An existing run, if the command asks for the same one again."""
    run = Run.open(location)
    # `auto` may mean another precision on each device, so a resume may name one instead. That is
    # the way out where the model fails the check of the precision that `auto` now picks.
    may_name_it = run.record.status == "unfinished" or settings.precision == run.record.precision
    if may_name_it and settings_of(run).precision == "auto":
        settings = replace(settings, precision="auto")
    refuse_other_settings(run, settings)
    if edited := edited_parts(run.record, settings):
        raise InputError(
            f"{location} was trained with other code for its {edited[0]}.\n"
            "Restore the plugin, or choose another --out."
        )
    began_with = run.record.dataset
    if began_with.version < dataset.manifest.version:
        dataset = Dataset.open(dataset.location, began_with.version)
        note(f"Keeping to version {began_with.version} of the dataset, which this run began with.")
    current = DatasetVersion.of(dataset)
    refuse_changes(location, {"dataset": began_with.identity}, {"dataset": current.identity})
    if current != began_with:  # The same data has moved.
        run.update(dataset=current)
    if run.record.status == "unfinished" and (retired := retired_recipe(run.record.settings)):
        told = f"This run began with {' and '.join(retired)}, and went on without."
        note(told)
        run.update(notes=list(dict.fromkeys([*run.record.notes, told])))
    return run


TOLERANCES = {"fp16": 0.02, "bf16": 0.1}  # bf16 has three bits fewer.
_TITLES = 16
_REMEDIES = {
    "fp16": "Use --precision bf16, or on a GPU that has none --precision fp32.",
    "bf16": "Use --precision fp32.",
}


def check_precision(
    architecture: Architecture,
    weights: Weights,
    fixed: Weights,
    titles: Titles,
    precision: str,
    device: torch.device,
) -> None:
    """Refuse a half precision that is too far off. `weights` and `fixed` are in fp32."""
    some, remedy = titles.spread(_TITLES), _REMEDIES[precision]
    model = architecture, weights, fixed
    # On the host, since a GPU may have room for the model only in half precision.
    expected = _outputs(*model, titles, some, torch.device("cpu"), torch.float32)
    try:
        found = _outputs(*model, titles, some, device, DTYPES[precision])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"this model does not run in {precision} ({error!r:.120}).\nUse --precision fp32."
        ) from error
    errors = [
        (a - b).norm() / b.norm().clamp(min=1e-30) for a, b in zip(found, expected, strict=True)
    ]
    worst = float(torch.stack(errors).max())
    if not math.isfinite(worst):
        raise InputError(f"this model's output is not finite in {precision}.\n{remedy}")
    message = (
        f"in {precision}, the encoder's output is {worst:.2%} off fp32's on {len(some)} titles"
    )
    if worst > TOLERANCES[precision]:
        raise InputError(f"{message}, and {TOLERANCES[precision]:.0%} is the limit.\n{remedy}")
    note(f"Checked: {message}.")


def is_unchecked(run: Run, precision: str) -> bool:
    """Whether `precision` is a half precision other than the one that the run has trained in."""
    return precision not in ("fp32", run.record.precision)


def check_precision_of_run(
    run: Run, weights: Weights, titles: Titles, precision: str, device: torch.device
) -> None:
    architecture = architecture_of(run)
    fixed = fixed_weights(architecture, run.location / FROZEN_FILE)
    check_precision(architecture, weights, fixed, titles, precision, device)


@torch.no_grad()
def _outputs(
    architecture: Architecture,
    weights: Weights,
    fixed: Weights,
    titles: Titles,
    news: Array,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The backbone's token states, if there is one, and the news vectors."""
    packed, places = titles.pack(news)
    packed, fixed = packed.to(device), in_precision(architecture, fixed, device, dtype)
    frozen = frozen_layers(architecture, fixed, dtype)
    encoder = trained_network(architecture, weights, fixed).news.to(device, dtype)
    states: list[Tensor] = []
    for half in halves_in(encoder):
        half.register_forward_hook(lambda _half, _inputs, output: states.append(output))
    vectors = encoder(packed, frozen(packed) if frozen else None).flatten(0, 1)[places]
    real = [each[packed.slots >= 0] for each in states if each.shape[:2] == packed.slots.shape]
    return [each.float().cpu() for each in (*real, vectors)]

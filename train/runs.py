"""A stored run as a job needs it: its settings, its model, and its dataset's titles."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError, refuse_changes
from bigfair.core.ragged import Array
from bigfair.model.backbones import halves_in
from bigfair.model.kernels import use_kernels_for
from bigfair.model.network import Architecture, Network, Weights
from bigfair.model.registry import code_of
from bigfair.model.stored import (
    fixed_weights,
    frozen_layers,
    in_precision,
    stored_architecture,
    trained_network,
)
from bigfair.model.titles import PackedTitles, Titles
from bigfair.store import Dataset
from bigfair.store.run import FROZEN_FILE, IdMap, Run, RunRecord
from bigfair.train.data.batches import TensorBundle, micro_batches_of
from bigfair.train.data.frozen_cache import FrozenCache
from bigfair.train.distributed.devices import DTYPES
from bigfair.train.presets import settings_of
from bigfair.train.settings import TrainSettings

TOLERANCES = {"fp16": 0.02, "bf16": 0.1}  # bf16 has three bits fewer.
_CHECKED_TITLES = 16
_REMEDIES = {
    "fp16": "Use --precision bf16, or on a GPU that has none --precision fp32.",
    "bf16": "Use --precision fp32.",
}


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


def titles_for(run: Run, dataset: Dataset) -> Titles:
    table = dataset.token_table(run.record.tokenizer_fingerprint, str(run.location))
    reads_abstracts = architecture_of(run).reads_abstracts
    if reads_abstracts and not dataset.has_abstracts:
        warn(f"{run.location} reads abstracts, but {dataset.location} has only titles to give it.")
    numbers = None
    if categories := IdMap.of(run, "categories"):
        numbers = categories.numbers(dataset.read_news(["category"])["category"])
    return Titles.of(dataset.tokens(table, reads_abstracts), numbers)


class LoadedModel:
    """What all of a run's checkpoints share, on a device: the weights that never change."""

    def __init__(self, run: Run, device: torch.device, dtype: torch.dtype) -> None:
        self.architecture, self._device, self._dtype = architecture_of(run), device, dtype
        self.fixed = fixed_weights(self.architecture, run.location / FROZEN_FILE, device, dtype)
        self.frozen = frozen_layers(self.architecture, self.fixed, dtype)
        self.cache: FrozenCache | None = None
        if self.frozen:
            use_kernels_for(device, self.frozen)

    def fill_cache(self, titles: Titles, uses: Array, gigabytes: float, folder: str | None) -> None:
        """Before any title is encoded, since the frozen layers run only through their cache."""
        if self.frozen:
            self.cache = FrozenCache(self.frozen, titles.tokens, uses, gigabytes, folder)

    def trained(self, weights: Weights) -> Network:
        network = trained_network(self.architecture, weights, self.fixed)
        network.to(self._device).news.to(self._dtype)
        use_kernels_for(self._device, network)
        return network

    def encode(self, network: Network, titles: PackedTitles, tokens_at_once: int) -> Tensor:
        """[slots, size]"""
        rows, cache = max(1, tokens_at_once // titles.slots.shape[1]), self.cache
        pieces = TensorBundle.of(micro_batches_of(titles, rows, cache), self._device)
        vectors = [
            network.news(piece.titles, cache.states(piece) if cache else None)
            for piece in pieces.to(self._device)
        ]
        return torch.cat(vectors).flatten(0, 1)


def check_new_precision(
    run: Run, dataset: Dataset, read: Callable[[], Weights], precision: str, device: torch.device
) -> None:
    """Check a half precision, unless it is the one that the run has trained in."""
    if precision not in ("fp32", run.record.precision):
        architecture = architecture_of(run)
        fixed = fixed_weights(architecture, run.location / FROZEN_FILE)
        check_precision(architecture, read(), fixed, titles_for(run, dataset), precision, device)


def check_precision(
    architecture: Architecture,
    weights: Weights,
    fixed: Weights,
    titles: Titles,
    precision: str,
    device: torch.device,
) -> None:
    """Refuse a half precision that is too far off on a few titles. The weights are in fp32.

    A model may be wrong in it and show no sign: T5 clamps what overflows, and trains on.
    """
    on_host, places = titles.pack(titles.spread(_CHECKED_TITLES))

    @torch.no_grad()
    def outputs(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """The backbone's token states, if there is one, and the news vectors."""
        packed = on_host.to(device)
        moved = in_precision(architecture, fixed, device, dtype)
        frozen = frozen_layers(architecture, moved, dtype)
        encoder = trained_network(architecture, weights, moved).news.to(device, dtype)
        states: list[Tensor] = []
        for half in halves_in(encoder):
            half.register_forward_hook(lambda _half, _inputs, output: states.append(output))
        vectors = encoder(packed, frozen(packed) if frozen else None).flatten(0, 1)[places]
        real = [each[packed.slots >= 0] for each in states if each.shape[:2] == packed.slots.shape]
        return [each.float().cpu() for each in (*real, vectors)]

    # On the host, since a GPU may have room for the model only in half precision.
    expected, remedy = outputs(torch.device("cpu"), torch.float32), _REMEDIES[precision]
    try:
        pairs = zip(outputs(device, DTYPES[precision]), expected, strict=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"this model does not run in {precision} ({error!r:.120}).\nUse --precision fp32."
        ) from error
    worst = float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max())
    if not math.isfinite(worst):
        raise InputError(f"this model's output is not finite in {precision}.\n{remedy}")
    found = (
        f"in {precision}, the encoder's output is {worst:.2%} off fp32's on {len(places)} titles"
    )
    if worst > TOLERANCES[precision]:
        raise InputError(f"{found}, and {TOLERANCES[precision]:.0%} is the limit.\n{remedy}")
    note(f"Checked: {found}.")

"""What a study will cost: counts from the dataset, and rates from a few real steps on this machine."""

import math
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from bigfair.core.console import duration, note
from bigfair.core.errors import InputError
from bigfair.core.ragged import Array, Ragged
from bigfair.jobs.study.plan import Cell
from bigfair.jobs.study.runner import Runner
from bigfair.model.registry import find_model
from bigfair.model.stored import frozen_layers, in_precision, network_with
from bigfair.model.titles import Titles
from bigfair.report.tables import Table
from bigfair.store import Dataset
from bigfair.store.run import MOST_IDS, WHAT_IF_CLICKS, WHAT_IF_IMPRESSIONS
from bigfair.store.scores import row_groups
from bigfair.train.data.batches import Batcher, TensorBundle, fit_shapes
from bigfair.train.data.frozen_cache import FrozenCache
from bigfair.train.data.samples import Samples, days_to_train_on
from bigfair.train.data.stream import SampleStream
from bigfair.train.distributed.devices import DTYPES, choose_device, resolve_precision
from bigfair.train.distributed.engine import build_optimizer
from bigfair.train.distributed.flat_weights import FlatWeights
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.loop import Schedule
from bigfair.train.memory import plan_memory
from bigfair.train.settings import ARCHITECTURAL, TrainSettings
from bigfair.train.start import InitialModel, backbone_for, from_backbone, from_words
from bigfair.train.step import Step

_COUNTED_STEPS = 16
_FEW_SAMPLES = 4  # A CPU may take a minute to tune a backbone on a whole batch.
_TRIES, _ENOUGH_SECONDS = 5, 1
_BYTES_OF_A_WEIGHT, _BYTES_OF_A_SCORE = 4, 5
_DECIDE_THE_RATES = (*ARCHITECTURAL, "batch_size", "non_clicks", "precision")


class Cost(NamedTuple):
    steps: int = 0
    tokens: int = 0  # that training encodes
    bytes: int = 0  # of the finished run
    seconds: float = 0

    def texts(self) -> list[str]:
        sizes = f"{self.tokens / 1e6:,.1f}M", f"{self.bytes / 2**30:,.2f} GB"
        return [f"{self.steps:,}", *sizes, duration(self.seconds)]


@dataclass(frozen=True)
class _Trial:
    """A model's parameters, and its times in seconds."""

    tuned: int
    fixed: int
    trained_token: float  # forward and backward, with its share of the user encoder
    update: float
    cached_token: float
    encoded_token: float
    scored_reader: float


class _Split(NamedTuple):
    impressions: int
    candidates: int
    news: Array  # for each title, whether the split uses it


class Costs:
    def __init__(self, dataset: Dataset) -> None:
        self.device, self._dataset = choose_device(0), dataset
        # A cell's own token table may not exist yet, and all vocabularies give similar lengths.
        self._table = dataset.manifest.token_tables[0]
        self._trials: dict[str, _Trial] = {}
        self._titles, self._split = cache(self._read_titles), cache(self._read_split)

    def of(self, settings: TrainSettings) -> Cost:
        """If it does not stop early."""
        days = days_to_train_on(self._dataset, settings)
        days.require_samples()
        settings = settings.fitted_to(sum(file.rows for file in days.sample_files()))
        titles = self._titles(settings.reads_abstracts)
        stream = SampleStream(days, titles.has_article, replace(settings, seed=0))
        schedule, lengths = Schedule.of(settings, stream.steps_per_epoch), titles.tokens.lengths
        batches = list(stream.batches(0, min(_COUNTED_STEPS, schedule.steps)))
        kind = repr([bool(settings.drop_ratio), *(getattr(settings, n) for n in _DECIDE_THE_RATES)])
        if kind not in self._trials:
            note(f"Timing a few steps of {settings.model}")
            self._trials[kind] = self._trial(settings, titles, batches[0])
        trial, checkpoints = self._trials[kind], math.ceil(schedule.steps / schedule.validate_every)

        test = self._split("test")
        splits = [test] if settings.refit else [test, self._split("valid")]
        tokens = schedule.steps * np.mean([lengths[each.distinct_news()].sum() for each in batches])
        encoded = sum(int(lengths[split.news].sum()) for split in splits)
        scored = checkpoints * sum(split.impressions for split in splits)
        scored += len(WHAT_IF_CLICKS) * min(test.impressions, WHAT_IF_IMPRESSIONS)
        seconds = tokens * trial.trained_token + schedule.steps * trial.update
        seconds += checkpoints * encoded * trial.encoded_token + scored * trial.scored_reader
        seconds += min(lengths.sum(), tokens + encoded) * trial.cached_token
        size = _BYTES_OF_A_WEIGHT * (checkpoints * trial.tuned + trial.fixed)
        size += _BYTES_OF_A_SCORE * checkpoints * sum(split.candidates for split in splits)
        return Cost(schedule.steps, int(tokens), size, float(seconds))

    def _read_titles(self, with_abstracts: bool) -> Titles:
        """Only their lengths matter, so every token is one that any vocabulary has."""
        titles = Titles.of(self._dataset.tokens(self._table, with_abstracts))
        tokens = Ragged(np.ones_like(titles.tokens.values), titles.tokens.lengths)
        return Titles(tokens, titles.has_article, np.zeros(len(titles), np.int64))

    def _read_split(self, name: str) -> _Split:
        is_used, candidates = np.zeros(len(self._titles(False)), bool), 0
        groups = row_groups(self._dataset.location, self._dataset.parts(name))
        for group in groups:
            history, shown = map(Ragged.from_arrow, group.read(["history", "candidates"]))
            is_used[history.values] = is_used[shown.values] = True
            candidates += len(shown.values)
        return _Split(sum(group.rows for group in groups), candidates, is_used)

    def _first_model(self, settings: TrainSettings, titles: Titles) -> InitialModel:
        model, users = find_model(settings.model), 0
        if model.uses_user_ids and settings.user_encoder in (None, "gru"):
            users = min(self._dataset.manifest.users["train"], MOST_IDS)
        if model.reads == "backbone":
            return from_backbone(settings, backbone_for(settings), titles, users=users)
        words = Tokenizer.from_buffer((self._dataset.location / self._table.tokenizer_path).read())
        return from_words(replace(settings, glove=None), words, users=users)

    def _trial(self, settings: TrainSettings, titles: Titles, samples: Samples) -> _Trial:
        """The trainer's own step, without DeepSpeed."""
        device, first = self.device, self._first_model(replace(settings, popularity=False), titles)
        model, dtype = first.architecture, DTYPES[resolve_precision(settings.precision, device)]
        if device.type == "cpu" and model.trainable_layers:
            samples = samples[:_FEW_SAMPLES]
        news, fixed = samples.distinct_news(), in_precision(model, first.frozen, device, dtype)
        began, cached = time.perf_counter(), None
        if frozen := frozen_layers(model, fixed, dtype):
            uses = np.bincount(news, minlength=len(titles))
            cached = FrozenCache(frozen, titles.tokens, uses, settings.cache_gb)
        caching = time.perf_counter() - began
        memory = plan_memory(model, device, dtype, settings)
        shapes = fit_shapes([samples], titles.tokens.lengths, 1, memory.micro_batch_tokens)
        batcher = Batcher(titles, shapes, settings.drop_ratio > 0, cache=cached)
        batch = TensorBundle.of(batcher.batch(samples), device).to(device)
        network = network_with(model, first.weights, fixed, settings.dropout)
        step = Step(network, settings, Ranks(0, 1, device), cached, memory.kept_tokens, dtype)
        weights = FlatWeights(network, device, dtype, settings.weight_decay > 0)

        def train() -> None:
            weights.attach_views()
            torch.autograd.backward(step(batch, 0).sum())

        training, update = self._timed(train), self._timed(build_optimizer(weights, settings).step)
        with torch.no_grad():
            network.eval()
            vectors = step.encode(batch)[batch.places]
            encoding = self._timed(lambda: step.encode(batch))
            scoring = self._timed(lambda: step.head(vectors, batch))
        tokens = int(titles.tokens.lengths[news].sum())
        return _Trial(
            tuned=sum(each.numel() for each in first.weights.values()),
            fixed=sum(each.numel() for each in fixed.values()),
            trained_token=training / tokens,
            update=update,
            cached_token=caching / tokens,
            encoded_token=encoding / tokens,
            scored_reader=scoring / len(batch.histories.mask),
        )

    def _timed(self, work: Callable[[], object]) -> float:
        """The best of a few tries, since the first ones allocate memory."""
        seconds: list[float] = []
        while len(seconds) < 2 or (len(seconds) < _TRIES and sum(seconds) < _ENOUGH_SECONDS):
            began = time.perf_counter()
            work()
            torch.get_device_module(self.device).synchronize()
            seconds.append(time.perf_counter() - began)
        return min(seconds)


def work_left_of(
    runner: Runner,
    cells: Sequence[Cell],
    lacking: dict[str, str],
    tokenizers: Sequence[str],
    jobs: int,
) -> tuple[Table, list[str]]:
    """What a dry run shows."""
    costs, rows, priced = Costs(runner.dataset), [], []
    doubts = [f"Some cells cannot start: {cause}" for cause in lacking.values()]
    for cell in cells:
        work, figures = runner.work_left(cell), ["-"] * 4
        if cell.name in lacking:
            work = ["cannot start"]
        elif "train" in work:
            try:
                priced.append(costs.of(cell.settings))
                figures = priced[-1].texts()
            except InputError as error:
                doubts.append(f"The cost of {cell.variant} is not known: {error}")
        rows.append([cell.name, ", ".join(work) or "done", *figures])
    rows.append(["All", "", *Cost(*map(sum, zip(Cost(), *priced, strict=True))).texts()])
    header = ["Cell", "Work left", "Steps", "Tokens", "Disk", "Time"]
    table = Table(f"{len(cells)} cells on {runner.dataset.location}", header, rows)
    sentences = [
        f"Times are for one {costs.device.type.upper()} device like this machine's, and {jobs} "
        f"{'cell runs' if jobs == 1 else 'cells run'} at a time.",
        *dict.fromkeys(doubts),
        *(f"A token table will be added for {name}." for name in tokenizers),
        f"Each step starts with: {shlex.join(runner.launcher)}",
    ]
    return table, sentences

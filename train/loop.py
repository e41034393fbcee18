"""The training loop: step, log, validate, save, until the schedule or early stopping ends it."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from bigfair.core.console import Meter, duration, log_file, note, points, warn
from bigfair.core.process import noting_termination
from bigfair.core.ragged import Array, Ragged
from bigfair.model.backbones import halves_in
from bigfair.model.kernels import linear, use_kernels_for
from bigfair.model.losses import Objective
from bigfair.model.network import Architecture, Network
from bigfair.model.registry import find_loss, find_student
from bigfair.model.stored import network_with
from bigfair.store import Dataset
from bigfair.store.ownership import Claim
from bigfair.store.run import IdMap, Run, best_checkpoint
from bigfair.store.tables import read_table
from bigfair.train.data.batches import Batch, Batcher, BatchShape, TensorBundle, fit_shapes, survey
from bigfair.train.data.frozen_cache import FrozenCache
from bigfair.train.data.samples import Drawing, Samples, days_to_train_on
from bigfair.train.data.stream import SampleStream, prefetched
from bigfair.train.distributed.devices import DTYPES, inference_dtype
from bigfair.train.distributed.engine import (
    Engine,
    EngineState,
    autocasts,
    deepspeed_config,
    precision_of,
    stage_of,
)
from bigfair.train.distributed.flat_weights import FlatWeights
from bigfair.train.distributed.ranks import JointError, Ranks
from bigfair.train.memory import MemoryPlan, gigabytes_needed, plan_memory
from bigfair.train.presets import settings_of
from bigfair.train.replay import RecordedStep, record_steps
from bigfair.train.runs import architecture_of, load_fixed, titles_for
from bigfair.train.scoring.split_scorer import SplitScorer, TitleEncoding
from bigfair.train.scoring.vector_scorer import NonFiniteScores
from bigfair.train.settings import USUAL_BATCH, ScheduleSettings, TrainSettings
from bigfair.train.states import MetricsLogger, States, TrainingProgress
from bigfair.train.step import LossHead, Step, TitlePass


def step_of(
    network: Network,
    cache: FrozenCache | None,
    ranks: Ranks,
    kept_tokens: int,
    dtype: torch.dtype,
    settings: TrainSettings,
) -> tuple[Step, FlatWeights]:
    """The network's weights move into flat buffers on the device."""
    use_kernels_for(ranks.device, network)
    states_dtype = next((half.input_dtype(dtype) for half in halves_in(network)), dtype)
    titles = TitlePass(network.news, cache, kept_tokens, states_dtype)
    added = {name: (find_loss(name), weight) for name, weight in settings.loss_terms.items()}
    objective = Objective(added)
    head = LossHead(network.user, objective, network.popularity)
    weights = FlatWeights(network, ranks.device, dtype, has_decay=settings.weight_decay > 0)
    return Step(titles, head, ranks, settings.seed), weights


@dataclass(frozen=True)
class Outcome:
    """A step's result. It stays on the device until the loop logs it."""

    losses: Tensor  # [terms]
    applied: Tensor | bool


class Learner:
    """All ranks call each method together."""

    def __init__(self, step: Step, engine: Engine) -> None:
        self.step, self.engine = step, engine
        self.recorded: dict[BatchShape | None, RecordedStep] = {}

    def record(self, trials: Sequence[TensorBundle[Batch]]) -> bool:
        """From now on, replay the step for batches of these shapes. False if that cannot be."""
        self.recorded = record_steps(self.step, self.engine.module, trials)
        return bool(self.recorded)

    def take(self, bundle: TensorBundle[Batch], number: int, rate_factor: float) -> Outcome:
        compute = self.recorded.get(bundle.content.shape, self._plain)
        losses = self.engine(partial(compute, bundle, number))
        return Outcome(losses.detach(), self.engine.update(losses.sum(), number, rate_factor))

    def _plain(self, bundle: TensorBundle[Batch], number: int) -> Tensor:
        self.engine.module.attach_views()
        return self.step(bundle.to(self.step.ranks.device), number)

    def close(self) -> None:
        self.recorded.clear()
        self.engine.close()


MOST_STEPS_BETWEEN_VALIDATIONS = 30_000
MOST_SKIPPED_IN_A_ROW = 40  # enough for a loss scale of 2³² to come down to 1


@dataclass(frozen=True)
class Schedule:
    """When a run validates, and how its learning rate moves. Both follow from the step alone."""

    steps: int
    validate_every: int
    warmup: float = 0.0

    @classmethod
    def of(cls, settings: ScheduleSettings, steps_per_epoch: int) -> "Schedule":
        steps = settings.epochs * steps_per_epoch
        usual = min(math.ceil(steps_per_epoch / 5), MOST_STEPS_BETWEEN_VALIDATIONS)
        every = settings.eval_every or usual
        return cls(min(steps, settings.max_steps or steps), every, settings.warmup)

    def validates_at(self, step: int) -> bool:
        return step > 0 and (step % self.validate_every == 0 or step == self.steps)

    def rate_factor(self, step: int) -> float:
        """Two straight lines, from 0 before the first step, through 1, to 0 after the last."""
        if not self.warmup:
            return 1.0
        peak = max(1, round(self.warmup * self.steps))
        return min(step / peak, (self.steps + 1 - step) / (self.steps + 1 - peak))


@dataclass
class _Clock:
    """Wall-clock figures since the last log entry."""

    samples: int = 0
    working: float = 0.0
    waiting: float = 0.0

    @property
    def rate(self) -> float:
        return self.samples / (self.working + self.waiting)


@dataclass(kw_only=True)
class Trainer:
    run: Run
    settings: ScheduleSettings
    schedule: Schedule
    ranks: Ranks
    learner: Learner
    bundles: Iterator[TensorBundle[Batch]]
    validator: SplitScorer
    encoding: TitleEncoding
    progress: TrainingProgress
    metrics: MetricsLogger | None  # only on the first rank
    claim: Claim | None  # only on the first rank

    def __post_init__(self) -> None:
        self._saved_step = self.progress.step
        self._saved_at = time.monotonic()
        self._clock = _Clock()
        self._unread: list[Outcome] = []
        self._logged_summary = ""

    def train(self) -> None:
        progress = self.progress
        with (
            noting_termination() as terminated,
            Meter("Step", self.schedule.steps, progress.step) as meter,
        ):
            while True:
                if self._validation_is_due():
                    with meter.paused():
                        self._validate()
                self._save_or_stop(terminated.is_set())  # at the end too, or a night would go on
                if progress.step == self.schedule.steps or self._has_stalled():
                    break
                self.take_step()
                meter.update(progress.step, self._summary())
        self.ranks.by_leader(self._finish)

    def take_step(self) -> Batch:
        """Unless it is time to log, the device may still be working on it."""
        step = self.progress.step + 1
        asked = time.perf_counter()
        bundle = next(self.bundles)
        received = time.perf_counter()
        self._unread.append(self.learner.take(bundle, step, self.schedule.rate_factor(step)))
        self.progress.step = step
        self._clock.samples += len(bundle.content)
        self._clock.waiting += received - asked
        self._clock.working += time.perf_counter() - received
        if step % self.settings.log_every == 0 or self.schedule.validates_at(step):
            self._log()
        return bundle.content

    def _read_outcomes(self) -> None:
        """The one place where the loop waits for the device."""
        started = time.perf_counter()
        progress = self.progress
        for outcome in self._unread:
            losses, applied = outcome.losses.tolist(), bool(outcome.applied)
            progress.skipped_steps += not applied
            progress.skipped_in_a_row = 0 if applied else progress.skipped_in_a_row + 1
            if math.isfinite(sum(losses)):
                progress.unlogged_losses.append(losses)
        self._unread.clear()
        self._clock.working += time.perf_counter() - started
        if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise self._diverged(f"for {progress.skipped_in_a_row} steps")

    def _log(self) -> None:
        self._read_outcomes()
        losses, names = self.progress.unlogged_losses, self.learner.step.head.loss_names
        means = np.mean(losses, axis=0).tolist() if losses else [None] * len(names)
        rate = self._clock.rate
        if self.metrics:
            self.metrics.log(
                self.progress.step,
                **{f"{name}_loss": mean for name, mean in zip(names, means, strict=True)},
                loss_scale=self.learner.engine.loss_scale,
                overflows=self.progress.skipped_steps,
                samples_per_second=rate,
                data_wait_seconds=self._clock.waiting,
            )
        loss = np.mean(losses, axis=0).sum() if losses else math.nan
        self._logged_summary = f"loss {loss:.3f}  {rate:,.{2 if rate < 10 else 0}f} samples/s"
        losses.clear()
        self._clock = _Clock()

    def _summary(self) -> str:
        """For the progress meter."""
        progress, parts = self.progress, [self._logged_summary]
        if progress.checkpoints:
            latest = progress.checkpoints[-1]
            parts.append(f"AUC cold {points(latest.cold)} heavy {points(latest.heavy)}")
        if progress.skipped_steps:
            parts.append(f"{progress.skipped_steps} overflows")
        return "  ".join(filter(None, parts))

    def _validation_is_due(self) -> bool:
        step, done = self.progress.step, self.progress.checkpoints
        return self.schedule.validates_at(step) and not (done and done[-1].step == step)

    def _validate(self) -> None:
        # Validation can outlast the notice that a scheduler gives, so the state is saved first.
        self._save()
        step, weights = self.progress.step, self.learner.engine.checkpoint()
        try:
            scorer = self.validator.prepare(weights, self.encoding)
            self.validator.blend(step, scorer)
            checkpoint = self.validator.score(step, scorer)
        except NonFiniteScores:
            raise self._diverged("in validation") from None
        self.progress.checkpoints.append(checkpoint)

        def keep() -> None:
            assert self.metrics and self.claim
            self.claim.confirm()
            self.run.weights(step).write(save(weights))
            self.run.update(checkpoints=list(self.progress.checkpoints))
            aucs = checkpoint.model_dump(exclude={"step"})
            self.metrics.log(step, **{f"{bucket}_auc": auc for bucket, auc in aucs.items()})

        self.ranks.by_leader(keep)
        note(
            f"Checkpoint at step {step:,}: validation AUC {points(checkpoint.overall)}, "
            f"heavy {points(checkpoint.heavy)}, cold {points(checkpoint.cold)}"
        )

    def _has_stalled(self) -> bool:
        checkpoints, patience = self.progress.checkpoints, self.settings.patience
        best = best_checkpoint(checkpoints)
        return bool(patience and best and sum(c.step > best.step for c in checkpoints) >= patience)

    def _save_or_stop(self, terminated: bool) -> None:
        overdue = time.monotonic() - self._saved_at >= 60 * self.settings.save_minutes
        terminated, overdue = self.ranks.any_of(terminated, overdue)
        if terminated or overdue:
            self._save()
        if terminated:
            raise JointError(
                f"stopped by a signal. The state of step {self._saved_step:,} is saved: "
                "repeat the command to resume."
            )

    def _save(self) -> None:
        """A state that is not finite, or cannot be written, leaves the earlier ones in place."""
        self._saved_at = time.monotonic()
        self._read_outcomes()
        if self.progress.step == self._saved_step or self.progress.skipped_in_a_row:
            return
        state = self.learner.engine.state()

        def write() -> bool:
            assert self.metrics and self.claim
            if not all(tensor.isfinite().all() for tensor in state.weights.values()):
                return False
            self.claim.confirm()
            try:
                self.progress.metrics_bytes = self.metrics.sync()
                States(self.run.location).save(self.progress, state)
            except OSError as error:
                warn(
                    f"cannot save the state of step {self.progress.step:,} ({error}). "
                    f"A resume would fall back to step {self._saved_step:,}."
                )
                return False
            return True

        if self.ranks.by_leader(write):
            self._saved_step = self.progress.step

    def _diverged(self, when: str) -> JointError:
        return JointError(
            f"the loss or its gradient stayed non-finite {when}, up to step {self.progress.step:,}. "
            f"{self.run.location} keeps its checkpoints and the last good state, of step "
            f"{self._saved_step:,}.\nStart a new run with a lower --lr or with --precision fp32."
        )

    def _finish(self) -> None:
        assert self.metrics and self.claim
        self.claim.confirm()
        self.metrics.sync()
        ended = "finished" if self.progress.step == self.schedule.steps else "stopped early"
        self.run.update(status=ended)
        States(self.run.location).remove()


_MOST_STEPS_COUNTED = 10_000
_MOST_POPULARITY_LR_FACTOR = 8
_SLOW_STEP_SECONDS = 5
_SLOW_RUN_SECONDS = 1_800


@contextmanager
def assemble_trainer(
    run: Run, step: int, settings: TrainSettings, ranks: Ranks, claim: Claim | None
) -> Iterator[Trainer]:
    """A trainer for the steps that follow `step`. Only the first rank has a claim on the run."""
    device, architecture = ranks.device, architecture_of(run)
    config = deepspeed_config(settings, settings.batch_size, device, ranks.count)
    precision = precision_of(config)
    progress, state = States(run.location).load(step)
    ranks.by_leader(lambda: run.rewind(progress.checkpoints, precision))

    dataset = days_to_train_on(run.dataset(), settings)
    titles = titles_for(run, dataset)
    settings = settings.at_batch(settings_of(run).batch_size)  # which a small log may have lowered
    stream = _stream(run, dataset, titles.has_article, settings)
    schedule = Schedule.of(settings, stream.steps_per_epoch)
    validator = SplitScorer(run, dataset, "valid", titles, ranks)
    validator.use_validation_pools()
    if not (validator.impressions or settings.refit):
        warn(
            "the dataset has no validation split: no early stopping, and the last step is selected."
        )
    scoring_dtype = inference_dtype(precision, device)
    fixed_weights, frozen = load_fixed(run, device, scoring_dtype)
    tuned = sum(tensor.numel() for tensor in state.weights.values())
    fixed = sum(tensor.numel() for tensor in fixed_weights.values())
    note(
        f"Training {(tuned + fixed) / 1e6:.1f}M parameters ({tuned / 1e6:.1f}M tuned) for "
        f"{schedule.steps:,} steps of {settings.batch_size} on {ranks.count} × {device.type}, "
        f"{precision}, ZeRO {stage_of(config)}. DeepSpeed's log is {log_file().name}"
    )
    dtype = DTYPES[precision]
    needs = gigabytes_needed(fixed, tuned, settings.cache_gb if frozen else 0, dtype)
    plans = ranks.gather(plan_memory(architecture, device, dtype, settings, sum(needs.values())))
    memory = min(plans, key=lambda plan: plan.kept_tokens)  # All ranks need the same shapes.
    surveyed = survey(stream)
    shapes = fit_shapes(surveyed, titles.tokens.lengths, ranks.count, memory.micro_batch_tokens)
    if device.type == "cpu":
        _warn_if_slow(architecture, shapes.row_counts[0] * titles.row_tokens, schedule.steps)
    else:
        _note_memory(needs | {"activations": memory.activation_gb}, device)
    cache = None
    if frozen:
        uses = _title_uses(dataset, stream, len(titles), schedule) + validator.in_use
        cache = FrozenCache(frozen, titles.tokens, uses, settings.cache_gb, settings.cache_folder)
    is_adaptive = architecture.has_adaptive_mix
    batcher = Batcher(titles, shapes, settings.drop_ratio > 0, ranks.rank, cache, is_adaptive)
    if is_adaptive:
        # A larger batch means fewer steps, so the mix gets a higher rate.
        factor = min(max(settings.batch_size / USUAL_BATCH, 1), _MOST_POPULARITY_LR_FACTOR)
        settings = replace(settings, popularity_lr=factor * settings.popularity_lr)

    def learner_from(state: EngineState, replays: bool) -> Learner:
        network = network_with(architecture, state.weights, fixed_weights, settings.dropout)
        forward, weights = step_of(network, cache, ranks, memory.kept_tokens, dtype, settings)
        chosen = replace(settings, compile=replays)
        engine = Engine(
            weights, chosen, deepspeed_config(chosen, chosen.batch_size, device, ranks.count)
        )
        engine.restore(state)
        return Learner(forward, engine)

    trials = _to_record(batcher, surveyed, memory, config, device) if settings.compile else []
    learner = learner_from(state, replays=bool(trials))
    if trials and not learner.record([TensorBundle.of(batch, device) for batch in trials]):
        # DeepSpeed settles as it starts whether gradients travel during the backward pass.
        learner.close()
        del learner
        learner = learner_from(state, replays=False)
    del state  # Three copies of the weights need not stay in the host's memory.
    batches = map(batcher.batch, stream.batches(step, schedule.steps))
    bundles = (TensorBundle.of(batch, device) for batch in batches)
    with ExitStack() as cleanup:
        cleanup.callback(learner.close)
        metrics = None
        if ranks.leads:
            metrics = MetricsLogger(run.location, progress.metrics_bytes)
            cleanup.callback(metrics.close)
        yield Trainer(
            run=run,
            settings=settings,
            schedule=schedule,
            ranks=ranks,
            learner=learner,
            bundles=cleanup.enter_context(closing(prefetched(bundles))),
            validator=validator,
            encoding=TitleEncoding(fixed_weights, cache, scoring_dtype, memory.micro_batch_tokens),
            progress=progress,
            metrics=metrics,
            claim=claim,
        )


def _to_record(
    batcher: Batcher,
    surveyed: list[Samples],
    memory: MemoryPlan,
    config: dict[str, Any],
    device: torch.device,
) -> list[Batch]:
    """A batch of each shape that the survey saw, the largest first, or none and a note of why."""
    usual = {batch.shape: batch for batch in map(batcher.batch, surveyed) if batch.shape}
    tokens = batcher.shapes.row_counts[-1] * batcher.titles.row_tokens
    # CUDA graphs share one step's memory, and a rare shape needs as much again. A CPU keeps all
    # that each shape computes, which is some four times its activations.
    copies = 2 if device.type == "cuda" else 4 * len(usual)
    if stage_of(config) == 3:
        note("The step is not replayed, since ZeRO 3 moves the weights.")
    elif autocasts(config):
        note("The step is not replayed, since DeepSpeed's torch_autocast is on.")
    elif not usual:
        note("The step is not replayed, since its titles do not fit in cache_gb.")
    elif copies * tokens > memory.kept_tokens:
        note(f"The step is not replayed, since activation_gb does not hold it {copies} times.")
    else:
        return [usual[shape] for shape in sorted(usual, reverse=True)]
    return []


def _note_memory(needs: dict[str, float], device: torch.device) -> None:
    room = torch.cuda.get_device_properties(device).total_memory / 2**30
    terms = ", ".join(f"{need:.1f} for {what}" for what, need in needs.items() if need)
    note(f"Planning for at most {sum(needs.values()):.1f} of the GPU's {room:.0f} GB: {terms}")


def _stream(
    run: Run, dataset: Dataset, has_article: Array, settings: TrainSettings
) -> SampleStream:
    return SampleStream(
        dataset,
        has_article,
        settings.batch_size,
        drawing_of(settings),
        settings.seed,
        IdMap.of(run, "users"),
        architecture_of(run).popularity,
    )


def drawing_of(settings: TrainSettings) -> Drawing:
    return Drawing(
        settings.drop_ratio,
        find_student(settings.student),
        settings.non_clicks,
        settings.history_length,
    )


def _title_uses(dataset: Dataset, stream: SampleStream, titles: int, schedule: Schedule) -> Array:
    """How often the run needs each title. Unless it is short, that is the same for every seed."""
    uses = np.zeros(titles)
    if schedule.steps < min(stream.steps_per_epoch, _MOST_STEPS_COUNTED):
        for samples in stream.batches(0, schedule.steps):
            uses[samples.news()] += 1
        return uses
    for file in dataset.sample_files():
        table = read_table(dataset.location, file, ["history", "click", "non_clicks"])
        history, others = (Ragged.from_arrow(table[name]) for name in ("history", "non_clicks"))
        uses += np.bincount(np.append(history.values, table["click"]), minlength=len(uses))
        uses += np.bincount(
            others.values, stream.drawing.non_clicks / others.lengths[others.rows], len(uses)
        )
    return uses


def _warn_if_slow(architecture: Architecture, tokens_per_step: float, steps: int) -> None:
    """Tell a user with no GPU how long the run will take. `tokens_per_step` are one rank's."""
    shape = architecture.backbone
    if not shape or not architecture.trainable_layers:
        return
    weights_of_a_layer = 4 * shape.size**2 + 2 * shape.size * shape.inner_size
    # Two operations for each weight and token going forward, and four going back.
    operations = 6 * tokens_per_step * weights_of_a_layer * architecture.trainable_layers
    seconds = operations / _matmul_rate()
    if seconds > _SLOW_STEP_SECONDS or seconds * steps > _SLOW_RUN_SECONDS:
        warn(
            f"with no GPU this will take at least {duration(seconds * steps)} "
            f"({duration(seconds)} a step), plus validation. --preset laptop takes minutes."
        )


def _matmul_rate(size: int = 1024, tries: int = 5) -> float:
    """This CPU's best rate on a matrix product, in operations a second."""
    square, seconds = torch.ones(size, size), []
    for _ in range(tries):
        started = time.perf_counter()
        linear(square, square)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)

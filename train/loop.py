"""The training loop: step, log, validate, save, until the schedule or early stopping ends it."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from bigfair.core.console import Meter, log_file, note, points, warn
from bigfair.core.process import noting_termination
from bigfair.model.stored import network_with, parameters_in
from bigfair.model.titles import Titles
from bigfair.store.ownership import Claim
from bigfair.store.run import IdMap, Run, best_checkpoint
from bigfair.train.data.batches import Batch, Batcher, Shapes, TensorBundle, fit_shapes
from bigfair.train.data.samples import Samples, days_to_train_on
from bigfair.train.data.stream import SampleStream, prefetched
from bigfair.train.distributed.devices import DTYPES
from bigfair.train.distributed.engine import (
    Engine,
    EngineState,
    deepspeed_config,
    precision_of,
    stage_of,
)
from bigfair.train.distributed.flat_weights import FlatWeights
from bigfair.train.distributed.ranks import JointError, Ranks
from bigfair.train.memory import gigabytes_needed, note_memory, plan_memory, warn_if_slow
from bigfair.train.presets import settings_of
from bigfair.train.replay import batches_to_record, record_steps
from bigfair.train.runs import LoadedModel, architecture_of, titles_for
from bigfair.train.scoring.split_scorer import SplitScorer
from bigfair.train.scoring.vector_scorer import NonFiniteScores
from bigfair.train.settings import USUAL_BATCH, ScheduleSettings, TrainSettings
from bigfair.train.states import MetricsLogger, States
from bigfair.train.step import Step

MOST_STEPS_BETWEEN_VALIDATIONS = 30_000
MOST_SKIPPED_IN_A_ROW = 40  # enough for a loss scale of 2³² to come down to 1
_MOST_POPULARITY_LR_FACTOR = 8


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


class Trainer:
    """All ranks call each method together. Only the first has a claim on the run, and writes."""

    def __init__(
        self, run: Run, step: int, settings: TrainSettings, ranks: Ranks, claim: Claim | None
    ) -> None:
        """Get ready for the steps that follow the saved state of `step`."""
        # A small log may have lowered the batch.
        self.settings = settings = settings.at_batch(settings_of(run).batch_size)
        self.run, self.ranks, self._claim = run, ranks, claim
        self._config = deepspeed_config(settings, ranks.device, ranks.count)
        precision = precision_of(self._config)
        self._dtype = DTYPES[precision]
        self.progress, state = States(run.location).load(step)
        ranks.by_leader(lambda: run.rewind(self.progress.checkpoints, precision))

        titles, stream = self._open_data()
        # Half precision would only slow a CPU down, so there what never changes is in fp32.
        is_cuda = ranks.device.type == "cuda"
        self.model = LoadedModel(run, ranks.device, self._dtype if is_cuda else torch.float32)
        surveyed = stream.survey()
        shapes = self._plan_steps(titles, surveyed, tuned=parameters_in(state.weights))
        batcher = self._start_batches(titles, stream, shapes)
        self._start_learning(state, batcher, surveyed)

        logged = self.progress.metrics_bytes
        self._metrics = MetricsLogger(run.location, logged) if ranks.leads else None
        self._saved_step, self._saved_at = step, time.monotonic()
        self._unread: list[tuple[Tensor, Tensor | bool]] = []  # what `Engine.learn` returned
        self._samples, self._working, self._waiting = 0, 0.0, 0.0  # since the last log entry
        self._logged_summary = ""

    def _open_data(self) -> tuple[Titles, SampleStream]:
        """What it trains and validates on, and so its schedule."""
        run, settings = self.run, self.settings
        dataset = days_to_train_on(run.dataset(), settings)
        titles = titles_for(run, dataset)
        users = IdMap.of(run, "users")
        with_signals = architecture_of(run).popularity
        stream = SampleStream(dataset, titles.has_article, settings, users, with_signals)
        self.schedule = Schedule.of(settings, stream.steps_per_epoch)
        self._validator = SplitScorer(run, dataset, "valid", titles, self.ranks)
        self._validator.use_validation_pools()
        if not (self._validator.impressions or settings.refit):
            warn(
                "the dataset has no validation split: no early stopping, and the last step is "
                "selected."
            )
        return titles, stream

    def _plan_steps(self, titles: Titles, surveyed: list[Samples], tuned: int) -> Shapes:
        """The memory that a step may take, and so the shapes of its batches, alike on all ranks."""
        settings, model, ranks = self.settings, self.model, self.ranks
        device, dtype, steps = ranks.device, self._dtype, self.schedule.steps
        fixed = parameters_in(model.fixed)
        note(
            f"Training {(tuned + fixed) / 1e6:.1f}M parameters ({tuned / 1e6:.1f}M tuned) for "
            f"{steps:,} steps of {settings.batch_size} on {ranks.count} × {device.type}, "
            f"{precision_of(self._config)}, ZeRO {stage_of(self._config)}. "
            f"DeepSpeed's log is {log_file().name}"
        )
        needs = gigabytes_needed(fixed, tuned, settings.cache_gb if model.frozen else 0, dtype)
        own_plan = plan_memory(model.architecture, device, dtype, settings, sum(needs.values()))
        self._memory = memory = min(ranks.gather(own_plan), key=lambda plan: plan.kept_tokens)
        shapes = fit_shapes(surveyed, titles.tokens.lengths, ranks.count, memory.micro_batch_tokens)
        if device.type == "cpu":
            warn_if_slow(model.architecture, shapes.row_counts[0] * titles.row_tokens, steps)
        else:
            note_memory(needs | {"activations": memory.activation_gb}, device)
        return shapes

    def _start_batches(self, titles: Titles, stream: SampleStream, shapes: Shapes) -> Batcher:
        settings, model, steps = self.settings, self.model, self.schedule.steps
        if model.frozen:
            uses = stream.title_uses(steps) + self._validator.in_use
            model.fill_cache(titles, uses, settings.cache_gb, settings.cache_folder)
        has_student, is_adaptive = settings.drop_ratio > 0, model.architecture.has_adaptive_mix
        batcher = Batcher(titles, shapes, has_student, self.ranks.rank, model.cache, is_adaptive)
        batches = map(batcher.batch, stream.batches(self.progress.step, steps))
        self.bundles = prefetched(TensorBundle.of(batch, self.ranks.device) for batch in batches)
        return batcher

    def _start_learning(
        self, state: EngineState, batcher: Batcher, surveyed: list[Samples]
    ) -> None:
        """An engine settles as it starts whether gradients travel during the backward pass.

        So it starts again if the step turns out not to be replayable.
        """
        trials = []
        if self.settings.compile:
            kept_tokens = self._memory.kept_tokens
            trials = batches_to_record(
                batcher, surveyed, kept_tokens, self._config, self.ranks.device
            )
        self._start_engine(state, replays=bool(trials))
        self.recorded = record_steps(self._step, self._engine.module, trials) if trials else {}
        if trials and not self.recorded:
            self._engine.close()
            del self._step, self._engine
            self._start_engine(state, replays=False)

    def _start_engine(self, state: EngineState, replays: bool) -> None:
        settings, model, ranks = replace(self.settings, compile=replays), self.model, self.ranks
        if model.architecture.has_adaptive_mix:
            # A larger batch means fewer steps, so the mix gets a higher rate.
            factor = min(max(settings.batch_size / USUAL_BATCH, 1), _MOST_POPULARITY_LR_FACTOR)
            settings = replace(settings, popularity_lr=factor * settings.popularity_lr)
        network = network_with(model.architecture, state.weights, model.fixed, settings.dropout)
        kept_tokens = self._memory.kept_tokens
        self._step = Step(network, settings, ranks, model.cache, kept_tokens, self._dtype)
        weights = FlatWeights(network, ranks.device, self._dtype, settings.weight_decay > 0)
        self._engine = Engine(weights, settings, ranks, state)

    def train(self) -> None:
        progress, schedule = self.progress, self.schedule
        with (
            noting_termination() as terminated,
            Meter("Step", schedule.steps, progress.step) as meter,
        ):
            while True:
                validated = (each.step for each in progress.checkpoints)
                if schedule.validates_at(progress.step) and progress.step not in validated:
                    with meter.paused():
                        self._validate()
                self._save_or_stop(terminated.is_set())  # at the end too, or a night would go on
                if progress.step == schedule.steps or self._has_stalled():
                    break
                self.take_step()
                meter.update(progress.step, self._summary())
        self.ranks.by_leader(self._finish)

    def take_step(self) -> Batch:
        """Unless it is time to log, the device may still be working on it."""
        step, asked = self.progress.step + 1, time.perf_counter()
        bundle = next(self.bundles)
        received = time.perf_counter()
        compute = partial(self.recorded.get(bundle.content.shape, self._plain_step), bundle, step)
        self._unread.append(self._engine.learn(compute, step, self.schedule.rate_factor(step)))
        self.progress.step = step
        self._samples += len(bundle.content)
        self._waiting += received - asked
        self._working += time.perf_counter() - received
        if step % self.settings.log_every == 0 or self.schedule.validates_at(step):
            self._log()
        return bundle.content

    def _plain_step(self, bundle: TensorBundle[Batch], step: int) -> Tensor:
        self._engine.module.attach_views()
        return self._step(bundle.to(self.ranks.device), step)

    def _read_losses(self) -> None:
        """The one place where the loop waits for the device."""
        progress, started = self.progress, time.perf_counter()
        for on_device, was_applied in self._unread:
            losses = on_device.tolist()
            applied = bool(was_applied)
            progress.skipped_steps += not applied
            progress.skipped_in_a_row = 0 if applied else progress.skipped_in_a_row + 1
            if math.isfinite(sum(losses)):
                progress.unlogged_losses.append(losses)
        self._unread.clear()
        self._working += time.perf_counter() - started
        if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise self._diverged(f"for {progress.skipped_in_a_row} steps")

    def _log(self) -> None:
        self._read_losses()
        losses, names = self.progress.unlogged_losses, self._step.loss_names
        means = np.mean(losses, axis=0).tolist() if losses else [None] * len(names)
        rate = self._samples / (self._working + self._waiting)
        if self._metrics:
            self._metrics.log(
                self.progress.step,
                **{f"{name}_loss": mean for name, mean in zip(names, means, strict=True)},
                loss_scale=self._engine.loss_scale,
                overflows=self.progress.skipped_steps,
                samples_per_second=rate,
                data_wait_seconds=self._waiting,
            )
        loss = np.mean(losses, axis=0).sum() if losses else math.nan
        self._logged_summary = f"loss {loss:.3f}  {rate:,.{2 if rate < 10 else 0}f} samples/s"
        losses.clear()
        self._samples, self._working, self._waiting = 0, 0.0, 0.0

    def _summary(self) -> str:
        """For the progress meter."""
        progress, parts = self.progress, [self._logged_summary]
        for latest in progress.checkpoints[-1:]:
            parts.append(f"AUC cold {points(latest.cold)} heavy {points(latest.heavy)}")
        if progress.skipped_steps:
            parts.append(f"{progress.skipped_steps} overflows")
        return "  ".join(filter(None, parts))

    def _validate(self) -> None:
        # Validation can outlast the notice that a scheduler gives, so the state is saved first.
        self._save()
        step, weights = self.progress.step, self._engine.checkpoint()
        try:
            scorer = self._validator.prepare(self.model, weights, self._memory.micro_batch_tokens)
            self._validator.blend(step, scorer)
            checkpoint = self._validator.score(step, scorer)
        except NonFiniteScores:
            raise self._diverged("in validation") from None
        self.progress.checkpoints.append(checkpoint)

        def keep() -> None:
            metrics = self._as_writer()
            self.run.weights(step).write(save(weights))
            self.run.update(checkpoints=list(self.progress.checkpoints))
            aucs = checkpoint.model_dump(exclude={"step"})
            metrics.log(step, **{f"{bucket}_auc": auc for bucket, auc in aucs.items()})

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
        self._read_losses()
        if self.progress.step == self._saved_step or self.progress.skipped_in_a_row:
            return
        state = self._engine.state()

        def write() -> bool:
            if not all(tensor.isfinite().all() for tensor in state.weights.values()):
                return False
            metrics = self._as_writer()
            try:
                self.progress.metrics_bytes = metrics.sync()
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

    def _finish(self) -> None:
        self._as_writer().sync()
        is_whole = self.progress.step == self.schedule.steps
        self.run.update(status="finished" if is_whole else "stopped early")
        States(self.run.location).remove()

    def _as_writer(self) -> MetricsLogger:
        """The first rank's log, once it is sure that no other job has taken over the run."""
        assert self._claim and self._metrics
        self._claim.confirm()
        return self._metrics

    def _diverged(self, when: str) -> JointError:
        return JointError(
            f"the loss or its gradient stayed non-finite {when}, up to step {self.progress.step:,}. "
            f"{self.run.location} keeps its checkpoints and the last good state, of step "
            f"{self._saved_step:,}.\nStart a new run with a lower --lr or with --precision fp32."
        )

    def close(self) -> None:
        self.bundles.close()
        self.recorded.clear()
        try:
            self._engine.close()  # which may raise after a fault of the device
        finally:
            if self._metrics:
                self._metrics.close()

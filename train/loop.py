"""The training loop: step, log, validate, save, until the schedule or early stopping ends it."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from safetensors.torch import save

from bigfair.core.console import Meter, note, points, warn
from bigfair.core.process import noting_termination
from bigfair.store.ownership import Claim
from bigfair.store.run import Run, best_checkpoint
from bigfair.train.data.batches import Batch
from bigfair.train.data.transfer import TensorBundle
from bigfair.train.distributed.ranks import JointError, Ranks
from bigfair.train.scoring.split_scorer import SplitScorer, TitleEncoding
from bigfair.train.scoring.vector_scorer import NonFiniteScores
from bigfair.train.settings import ScheduleSettings
from bigfair.train.state.metrics_log import MetricsLogger
from bigfair.train.state.states import States, TrainingProgress
from bigfair.train.step.learner import Learner, Outcome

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

"""The training loop: step, log, validate, save, until the schedule or early stopping ends it."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import save

from bigfair.core.console import Meter, note, points, warn
from bigfair.core.errors import BigfairError
from bigfair.core.signals import noting_termination
from bigfair.store.lock import Claim
from bigfair.store.run import Run, best_checkpoint
from bigfair.train.data.batches import Window
from bigfair.train.data.prefetch import prefetched
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.schedule import Schedule
from bigfair.train.scoring.split_scorer import NonFiniteScores, SplitScorer
from bigfair.train.settings import TrainSettings
from bigfair.train.state.metrics_log import MetricsLogger
from bigfair.train.state.states import Progress, States
from bigfair.train.step.frozen_cache import FrozenCache
from bigfair.train.step.learner import Updates
from bigfair.train.step.windows import StepResult

MOST_SKIPPED_IN_A_ROW = 40  # enough for a loss scale of 2³² to come down to 1


@dataclass
class _Clock:
    """Wall-clock figures since the last log entry."""

    samples: int = 0
    working: float = 0.0
    waiting: float = 0.0

    @property
    def rate(self) -> float:
        return self.samples / (self.working + self.waiting)


@dataclass
class Trainer:
    run: Run
    settings: TrainSettings
    schedule: Schedule
    ranks: Ranks
    updates: Updates
    validator: SplitScorer
    cache: FrozenCache | None
    inference_dtype: torch.dtype
    progress: Progress
    journal: MetricsLogger | None  # the leader's
    claim: Claim | None  # the leader's
    _clock: _Clock = field(default_factory=_Clock)

    def __post_init__(self) -> None:
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def train(self, windows: Iterator[Window]) -> None:
        progress = self.progress
        with (
            noting_termination() as terminated,
            closing(prefetched(windows)) as ready,
            Meter("Step", self.schedule.steps, progress.step) as meter,
        ):
            while True:
                if self._validation_is_due():
                    with meter.paused():
                        self._validate()
                if progress.step == self.schedule.steps or self._has_stalled():
                    break
                self._save_or_stop(terminated.is_set())
                summary = self._take(ready)
                meter.update(progress.step, summary)
        self.ranks.by_leader(self._finish)

    def _take(self, windows: Iterator[Window]) -> str:
        """One window's steps. Returns a line for the progress meter."""
        progress, clock, before = self.progress, self._clock, self.progress.step
        asked = time.perf_counter()
        window = next(windows)
        received = time.perf_counter()
        try:
            results = self.updates.take(window, before + 1)
        except FloatingPointError:
            raise self._diverged("in the news encoder") from None
        clock.samples += sum(map(len, window.batches))
        clock.waiting += received - asked
        clock.working += time.perf_counter() - received
        for result in results:
            self._count(result)
        every = self.settings.log_every
        if progress.step // every > before // every or self.schedule.validates_at(progress.step):
            self._log()
        summary = f"loss {np.mean([sum(result.losses) for result in results]):.3f}"
        summary += f"  {clock.rate:,.{2 if clock.rate < 10 else 0}f} samples/s"
        if progress.checkpoints:
            latest = progress.checkpoints[-1]
            summary += f"  AUC cold {points(latest.cold)} heavy {points(latest.heavy)}"
        return summary + (f"  {progress.skipped_steps} overflows" if progress.skipped_steps else "")

    def _count(self, result: StepResult) -> None:
        progress = self.progress
        progress.step += 1
        progress.skipped_steps += not result.applied
        progress.skipped_in_a_row = 0 if result.applied else progress.skipped_in_a_row + 1
        if math.isfinite(sum(result.losses)):
            progress.unlogged_losses.append(result.losses)
        if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise self._diverged(f"for {progress.skipped_in_a_row} steps")

    def _log(self) -> None:
        losses, names = self.progress.unlogged_losses, self.updates.loss_names
        means = np.mean(losses, axis=0).tolist() if losses else [None] * len(names)
        if self.journal:
            self.journal.log(
                self.progress.step,
                **{f"{name}_loss": mean for name, mean in zip(names, means, strict=True)},
                loss_scale=self.updates.loss_scale,
                overflows=self.progress.skipped_steps,
                samples_per_second=self._clock.rate,
                data_wait_seconds=self._clock.waiting,
            )
        losses.clear()
        self._clock = _Clock()

    def _validation_is_due(self) -> bool:
        step, done = self.progress.step, self.progress.checkpoints
        return self.schedule.validates_at(step) and not (done and done[-1].step == step)

    def _validate(self) -> None:
        # Validation can outlast the notice that a scheduler gives, so the state is saved first.
        self._save()
        step, weights = self.progress.step, self.updates.weights()
        try:
            scorer = self.validator.prepare(weights, self.cache, self.inference_dtype)
            checkpoint = self.validator.score(step, scorer)
        except NonFiniteScores:
            raise self._diverged("in validation") from None
        self.progress.checkpoints.append(checkpoint)

        def keep() -> None:
            assert self.journal and self.claim
            self.claim.confirm()
            self.run.weights(step).write(save(weights))
            self.run.update(checkpoints=list(self.progress.checkpoints))
            aucs = checkpoint.model_dump(exclude={"step"})
            self.journal.log(step, **{f"{bucket}_auc": auc for bucket, auc in aucs.items()})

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
            raise BigfairError(
                f"stopped by a signal. The state of step {self._saved_step:,} is saved: "
                "repeat the command to resume."
            )

    def _save(self) -> None:
        """A state that is not sound, or cannot be written, leaves the earlier ones in place."""
        self._saved_at = time.monotonic()
        if self.progress.step == self._saved_step or self.progress.skipped_in_a_row:
            return
        state = self.updates.state()

        def write() -> bool:
            assert self.journal and self.claim
            if not all(tensor.isfinite().all() for tensor in state.weights.values()):
                return False
            self.claim.confirm()
            try:
                self.progress.journal_bytes = self.journal.sync()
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

    def _diverged(self, when: str) -> BigfairError:
        return BigfairError(
            f"the loss or its gradient stayed non-finite {when}, up to step {self.progress.step:,}. "
            f"{self.run.location} keeps its checkpoints and the last good state, of step "
            f"{self._saved_step:,}.\nStart a new run with a lower --lr or with --precision fp32."
        )

    def _finish(self) -> None:
        assert self.journal and self.claim
        self.claim.confirm()
        self.journal.sync()
        ended = "finished" if self.progress.step == self.schedule.steps else "stopped early"
        self.run.update(status=ended)
        States(self.run.location).remove()

"""Which checkpoint a run stands for. Gates, reports, `predict` and `export` all ask here.

Only validation has a say. The test split never does, so its figures stay honest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bigfair.core.console import points
from bigfair.core.errors import InputError
from bigfair.core.keywords import SelectionOptions
from bigfair.store.run import Checkpoint, Run


def best_checkpoint(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Best overall on validation. The earlier step wins a tie."""
    measured = [checkpoint for checkpoint in checkpoints if checkpoint.overall is not None]
    return max(measured, key=lambda checkpoint: checkpoint.overall or 0.0, default=None)


def default_step(run: Run) -> int:
    """The best overall on validation, or the last if the run had no validation."""
    best = best_checkpoint(run.record.checkpoints)
    return best.step if best else run.steps()[-1]


@dataclass(frozen=True)
class Selection:
    """The options that choose a checkpoint. Equal ones choose the same in every command."""

    checkpoint: int | None = None
    max_heavy_loss: float | None = None
    cold_threshold: int | None = None  # by default the one that the run was validated with

    @classmethod
    def of(cls, options: SelectionOptions) -> "Selection":
        return cls(options.checkpoint, options.max_heavy_loss, options.cold_threshold)

    def __post_init__(self) -> None:
        if self.checkpoint is not None and self.max_heavy_loss is not None:
            raise InputError("--checkpoint and --max-heavy-loss both choose a step. Give one.")
        if self.max_heavy_loss is not None and not 0 <= self.max_heavy_loss < 0.5:
            raise InputError(
                f"--max-heavy-loss is {self.max_heavy_loss:g}. Give a fraction below 0.5, not "
                "points: 0.003 is 0.3 points."
            )

    def step_of(self, run: Run) -> int:
        if self.max_heavy_loss is not None:
            return self._best_for_cold(run, self.max_heavy_loss)
        if self.checkpoint is None:
            return default_step(run)
        if self.checkpoint not in run.steps():
            steps = ", ".join(map(str, run.steps()))
            raise InputError(
                f"{run.location} has no checkpoint at step {self.checkpoint}. It has: {steps}."
            )
        return self.checkpoint

    def rule_for(self, run: Run) -> str:
        """Why the step is that one, as the end of a sentence."""
        if self.checkpoint is not None:
            return "the one that --checkpoint names"
        if self.max_heavy_loss is not None:
            return (
                "the best for cold users on validation, of those that cost heavy users at most "
                f"{points(self.max_heavy_loss)} points there"
            )
        if best_checkpoint(run.record.checkpoints):
            return "the best for all users on validation"
        return "the last, since the run had no validation"

    def validated(self, run: Run, step: int) -> Checkpoint:
        """A step's AUC on validation, for these options' cold users."""
        recorded = run.record.checkpoints[run.steps().index(step)]
        if self.cold_threshold is None or recorded.overall is None:
            return recorded
        scores = run.scores(run.record.dataset.valid_identity, step)
        return Checkpoint(step=step, **scores.aucs(self.cold_threshold))

    def _best_for_cold(self, run: Run, max_heavy_loss: float) -> int:
        usual = self.validated(run, default_step(run))
        if usual.cold is None or usual.heavy is None:
            raise InputError(
                f"{run.location} was not validated on both cold and heavy users, so "
                "--max-heavy-loss has nothing to choose by. Leave it out."
            )
        checkpoints = (self.validated(run, step) for step in run.steps())
        lowest = usual.heavy - max_heavy_loss
        allowed = [each for each in checkpoints if (each.heavy or 0.0) >= lowest]
        return max(allowed, key=lambda checkpoint: checkpoint.cold or 0.0).step

"""When a run validates, and where its windows end. Both follow from the step alone."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from bigfair.train.data.samples import Samples
from bigfair.train.settings import ScheduleSettings

MOST_STEPS_BETWEEN_VALIDATIONS = 30_000


@dataclass(frozen=True)
class Schedule:
    steps: int
    validate_every: int
    window_steps: int = 1

    @classmethod
    def of(cls, settings: ScheduleSettings, steps_per_epoch: int, window: int = 1) -> "Schedule":
        """`window` is in steps."""
        steps = settings.epochs * steps_per_epoch
        # In whole windows, since a validation cuts one short.
        windows = min(
            math.ceil(steps_per_epoch / 5 / window), MOST_STEPS_BETWEEN_VALIDATIONS // window
        )
        every = settings.eval_every or max(windows, 1) * window
        return cls(min(steps, settings.max_steps or steps), every, window)

    @property
    def longest_window(self) -> int:
        return min(self.window_steps, self.validate_every)

    def validates_at(self, step: int) -> bool:
        return step > 0 and (step % self.validate_every == 0 or step == self.steps)

    def windows(self, batches: Iterator[Samples], step: int) -> Iterator[tuple[int, list[Samples]]]:
        """Group the batches that follow `step`, which is the end of a window.

        Each group comes with its first step.
        """
        while step < self.steps:
            until_validation = self.validate_every - step % self.validate_every
            size = min(self.window_steps, until_validation, self.steps - step)
            yield step + 1, list(itertools.islice(batches, size))
            step += size

"""Telling a user who has no GPU how long a run will take, before any step is taken."""

import time

import torch

from bigfair.core.console import duration, warn
from bigfair.model.architecture import Architecture
from bigfair.model.kernels.linear import linear

_SLOW_STEP_SECONDS = 5
_SLOW_RUN_SECONDS = 1_800


def warn_if_slow(architecture: Architecture, tokens_per_step: float, steps: int) -> None:
    """`tokens_per_step` are one rank's."""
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

"""The two ways to take a window's steps: exactly, or with one update of the news encoder."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from bigfair.train.data.batches import Window

_MOST_TRIES = 16  # Each but the first halves the loss scale.


class Learner(Protocol):
    """A module with its optimizer."""

    def __call__(self, *inputs: object) -> Tensor: ...

    def update(self, loss: Tensor) -> bool: ...

    @property
    def loss_scale(self) -> float: ...


@dataclass(frozen=True)
class StepResult:
    losses: list[float]
    applied: bool


def take_step(learner: Learner, *inputs: object) -> StepResult:
    losses = learner(*inputs)
    applied = learner.update(losses.sum())
    return StepResult(losses.tolist(), applied)


def take_window(encoder: Learner, head: Learner, window: Window, first: int) -> list[StepResult]:
    """Train the head step by step against fixed vectors, then give the encoder their gradient."""
    vectors = encoder(window, first)
    held = vectors.detach().float()
    gradient, results = torch.zeros_like(held), []
    for step, batch in enumerate(window.batches, first):
        rows, scale = batch.titles.to(held.device, non_blocking=True), head.loss_scale
        own = held[rows].requires_grad_()
        results.append(take_step(head, own, batch, step))
        if results[-1].applied:
            assert own.grad is not None
            # The loss scaler watches only the weights, and a vector's gradient can overflow alone.
            gradient.index_add_(0, rows, own.grad.nan_to_num(0.0, 0.0, 0.0), alpha=1 / scale)
    if not (applied := sum(result.applied for result in results)):
        return results
    gradient /= applied
    for _ in range(_MOST_TRIES):  # An fp16 overflow must not cost the whole window.
        if encoder.update((vectors.float() * gradient).sum()):
            return results
        vectors = encoder(window, first)
    raise FloatingPointError

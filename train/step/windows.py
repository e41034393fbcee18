"""The two ways to take a window's steps: exactly, or with one update of the news encoder."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from bigfair.train.data.batches import Window

_MOST_RETRIES = 16  # Each halves the loss scale.


class Trainable(Protocol):
    """A module with its optimizer."""

    @property
    def scales_loss(self) -> bool: ...

    def __call__(self, *inputs: object) -> Tensor: ...

    def update(self, loss: Tensor) -> Tensor | bool:
        """Whether the gradient was finite, and so applied."""


@dataclass(frozen=True)
class Outcome:
    """Of a window's steps. It stays on the device until the loop logs it."""

    losses: Tensor  # [steps, terms]
    applied: Tensor | bool  # for each step, or for all
    retries: int = 0  # of the encoder's update, after an overflow

    def read(self) -> list[tuple[list[float], bool]]:
        """Each step's losses, and whether it was applied. This waits for the device."""
        applied = torch.as_tensor(self.applied).expand(len(self.losses))
        return list(zip(self.losses.tolist(), applied.tolist(), strict=True))


def take_exact_step(model: Trainable, window: Window, step: int) -> Outcome:
    losses = model(window, step)
    return Outcome(losses.detach()[None], model.update(losses.sum()))


def take_window(encoder: Trainable, head: Trainable, window: Window, first_step: int) -> Outcome:
    """Train the head step by step against fixed vectors, then give the encoder their gradient."""
    vectors = encoder(window, first_step)
    outcome, gradient = _train_head(head, vectors.detach().float(), window, first_step)
    applied = encoder.update((vectors.float() * gradient).sum())
    retries = 0
    # An overflow must not cost the whole window. The loss scaler has told the host of it already.
    while encoder.scales_loss and not applied and retries < _MOST_RETRIES:
        retries += 1
        applied = encoder.update((encoder(window, first_step).float() * gradient).sum())
    return Outcome(outcome.losses, outcome.applied & applied, retries)


def _train_head(
    head: Trainable, vectors: Tensor, window: Window, first_step: int
) -> tuple[Outcome, Tensor]:
    """Also returns the vectors' gradient, as a mean over the steps that were applied."""
    gradient, zero = torch.zeros_like(vectors), vectors.new_zeros(())
    losses, applied = [], []
    for step, batch in enumerate(window.batches, first_step):
        own = vectors.index_select(0, batch.places).requires_grad_()
        terms = head(own, batch, step)
        was_applied = torch.as_tensor(head.update(terms.sum()))
        assert own.grad is not None
        gradient.index_add_(0, batch.places, torch.where(was_applied, own.grad, zero))
        losses.append(terms.detach())
        applied.append(was_applied)
    steps_applied = torch.stack(applied)
    return Outcome(torch.stack(losses), steps_applied), gradient / steps_applied.sum().clamp(min=1)

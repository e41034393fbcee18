"""Bringing any model's token states to a scale at which dot products can be trained."""

import torch
from torch import Tensor, nn

from bigfair.model.backbones.half import Half
from bigfair.model.packing import PackedTitles

_TOKEN_NORM = 6.0  # about that of MiniLM's states


class Standardizer(Half):
    """Shifts and scales each dimension by fixed figures, which a new run measures on its titles.

    A few of GPT-2's dimensions are hundreds of times as large as the rest, and alike for all
    texts. They would decide every score. Above a backbone that is all frozen, this is all there is.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size, size)
        self.center = nn.Parameter(torch.zeros(size), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(size), requires_grad=False)

    def fit(self, tokens: Tensor) -> None:
        """To the states of some real tokens, as [tokens, size]."""
        spread, mean = torch.std_mean(tokens, 0, correction=0)
        spread = spread.clamp(min=max(0.1 * float(spread.median()), 1e-3))
        self.center.copy_(mean)
        self.scale.copy_(_TOKEN_NORM / len(mean) ** 0.5 / spread)

    def forward(self, titles: PackedTitles, states: Tensor | None = None) -> Tensor:
        assert states is not None
        return (states - self.center) * self.scale

    def tuned_layers(self) -> list[nn.Module]:
        return []

    def pretrained(self) -> dict[str, nn.Parameter]:
        return {}

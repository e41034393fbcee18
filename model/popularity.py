"""Mixing a reader's interest in an article with its popularity, by how much history there is."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.core.popularity import SIGNALS

_UNITS = 16


class PopularityMix(nn.Module):
    """score = a(n) · interest + b(n) · appeal(signals), for a history of n clicks. All in fp32.

    It starts as interest + log click rate, which is how two independent odds combine.
    """

    def __init__(self) -> None:
        super().__init__()
        self.direct = nn.Parameter(torch.tensor([1.0, 0.0, 0.0]))
        self.hidden = nn.Parameter(0.25 * torch.randn(_UNITS, len(SIGNALS)))
        self.hidden_bias = nn.Parameter(torch.zeros(_UNITS))
        self.output = nn.Parameter(torch.zeros(_UNITS))
        self.by_history = nn.Parameter(torch.zeros(2, 3))

    def appeal(self, signals: Tensor) -> Tensor:
        """One number for each article, from its [..., 3] signals."""
        signals = signals.float()
        hidden = F.linear(signals, self.hidden.float(), self.hidden_bias.float()).tanh()
        return signals @ self.direct.float() + hidden @ self.output.float()

    def weights(self, clicks: Tensor) -> Tensor:
        """[..., 2]: a and b, both positive."""
        clicks = clicks.float()
        amounts = torch.stack([torch.ones_like(clicks), clicks.log1p() - 3, 1 / (1 + clicks)], -1)
        return F.linear(amounts, self.by_history.float()).exp()

    def forward(self, interest: Tensor, signals: Tensor, clicks: Tensor) -> Tensor:
        """`clicks` and the signals' leading dimensions broadcast to those of `interest`."""
        personal, popular = self.weights(clicks).unbind(-1)
        return personal * interest + popular * self.appeal(signals)

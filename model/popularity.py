"""Mixing a reader's interest in an article with its popularity, by how much history there is."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.model.names import MixName
from bigfair.signals.definitions import MIX_INPUTS, SIGNALS


class PopularityMix(nn.Module):
    """score = a(n) · interest + b(n) · appeal(signals), for a history of n clicks. All in fp32.

    It starts as interest + log click rate, which is how two independent odds combine.
    """

    def __init__(self, inputs: int = len(SIGNALS), units: int = 16) -> None:
        super().__init__()
        self.direct = nn.Parameter(F.pad(torch.ones(1), (0, inputs - 1)))
        # The details' weights start at zero, so one that training never saw has no effect.
        of_signals = 0.25 * torch.randn(units, len(SIGNALS))
        self.hidden = nn.Parameter(F.pad(of_signals, (0, inputs - len(SIGNALS))))
        self.hidden_bias = nn.Parameter(torch.zeros(units))
        self.output = nn.Parameter(torch.zeros(units))
        self.by_history = nn.Parameter(torch.zeros(2, 3))

    def appeal(self, inputs: Tensor) -> Tensor:
        """One number for each candidate, from its [..., len(MIX_INPUTS)] inputs."""
        used = inputs[..., : len(self.direct)].float()
        hidden = F.linear(used, self.hidden.float(), self.hidden_bias.float()).tanh()
        return used @ self.direct.float() + hidden @ self.output.float()

    def weights(self, clicks: Tensor) -> Tensor:
        """[..., 2]: a and b, both positive."""
        clicks = clicks.float()
        amounts = torch.stack([torch.ones_like(clicks), clicks.log1p() - 3, 1 / (1 + clicks)], -1)
        return F.linear(amounts, self.by_history.float()).exp()

    def trusted(self, users: Tensor, newcomer: Tensor, clicks: Tensor) -> Tensor:
        """The user vectors to score with. `clicks` broadcasts to them."""
        return users

    def forward(self, interest: Tensor, appeal: Tensor, clicks: Tensor) -> Tensor:
        """The other two broadcast to `interest`."""
        personal, popular = self.weights(clicks).unbind(-1)
        return personal * interest + popular * appeal


class AdaptiveMix(PopularityMix):
    """It reads the details too, and trusts a history of n clicks only by n / (n + k).

    A vector from one click is as long as any, and far noisier. So it is drawn toward the
    newcomer's, which also keeps what that one has learned of everybody's taste.
    """

    def __init__(self) -> None:
        super().__init__(len(MIX_INPUTS), units=64)
        self.log_k = nn.Parameter(torch.tensor([math.log(3)]))

    def trust(self, clicks: Tensor) -> Tensor:
        return clicks / (clicks + self.log_k.float().exp())

    def trusted(self, users: Tensor, newcomer: Tensor, clicks: Tensor) -> Tensor:
        return torch.lerp(newcomer.float(), users.float(), self.trust(clicks))


MIXES: dict[MixName, type[PopularityMix]] = {"basic": PopularityMix, "adaptive": AdaptiveMix}

"""Dropout that is cheap on a CPU, where torch's own draws take a tenth of a step."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from bigfair.model.attention import SelfAttention

_LEVELS = 2**16
_DRAWS_IN_A_WORD = 4


def dropout(values: Tensor, rate: float) -> Tensor:
    """Like torch's, and seeded by torch's generator. The rate is cut to 16 bits."""
    source = np.random.SFC64(int(torch.randint(2**62, ())))
    words = source.random_raw(math.ceil(values.numel() / _DRAWS_IN_A_WORD))
    draws = words.view(np.uint16)[: values.numel()]
    dropped = int(rate * _LEVELS)
    # The backward pass keeps this mask. As bytes it is small, and quicker than as booleans.
    kept = torch.from_numpy((draws >= dropped).view(np.uint8)).view(values.shape)
    return (values * kept).mul_(_LEVELS / (_LEVELS - dropped))


class CpuDropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        if self.training and 0 < self.p < 1:
            return dropout(values, self.p)
        return super().forward(values)


class CpuSelfAttention(SelfAttention):
    """A CPU has no fused attention with dropout, and torch's fallback uses its slow draws."""

    def weigh_values(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        if not (self.training and self.dropout):
            return super().weigh_values(query, key, value, mask)
        bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        scores = torch.add(bias, query @ key.mT, alpha=query.shape[-1] ** -0.5)
        return dropout(scores.softmax(-1).to(query.dtype), self.dropout) @ value

"""Dropout that is cheap on a CPU too, where torch's own draws took a tenth of a step."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEVELS = 2**16


def dropout(values: Tensor, rate: float) -> Tensor:
    """Like torch's, and seeded by torch's generator. On a CPU the rate is cut to 16 bits."""
    if not rate or values.device.type != "cpu":
        return F.dropout(values, rate)
    source = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = source.random_raw(-(-values.numel() // 4)).view(np.uint16)[: values.numel()]
    dropped = int(rate * _LEVELS)
    # The backward pass keeps this mask. As bytes it is small, and quicker than as booleans.
    kept = torch.from_numpy((draws >= dropped).view(np.uint8)).view(values.shape)
    return (values * kept).mul_(_LEVELS / (_LEVELS - dropped))


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p) if self.training else values

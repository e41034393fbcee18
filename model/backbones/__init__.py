"""From token ids to token states: a pretrained language model, in a frozen and a tuned half."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from bigfair.model.titles import PackedTitles


class Half(nn.Module):
    """A backbone below its cut, which is frozen, or above it."""

    def __init__(self, size: int, description: object) -> None:
        super().__init__()
        self.size = size
        self.description = str(description)  # With the weights, it is the frozen cache's key.
        self.fixed_names: list[str] = []  # of the parameters that are stored once for a run

    def forward(self, titles: PackedTitles, states: Tensor | None = None) -> Tensor:
        """Token states as [rows, tokens, size]. `states` is the output of the half below."""
        raise NotImplementedError

    def input_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of the states that it takes from below, when it computes in `dtype`."""
        return dtype

    def tuned_layers(self) -> list[nn.Module]:
        return []

    def pretrained(self) -> dict[str, nn.Parameter]:
        """Its weights that come from the backbone's files, by their names in the whole backbone."""
        return dict(self.named_parameters())

    def keep_fixed(self) -> Self:
        self.fixed_names = [name for name, _ in self.named_parameters()]
        return self.requires_grad_(False)

    def fixed(self) -> dict[str, nn.Parameter]:
        """Those of the pretrained weights that training never changes."""
        own = {self.get_parameter(name) for name in self.fixed_names}
        return {name: each for name, each in self.pretrained().items() if each in own}

    def share(self, weights: Mapping[str, Tensor]) -> None:
        """Take its fixed weights without a copy, so that a device holds a large model once."""
        for name, parameter in self.fixed().items():
            parameter.data = weights[name].view_as(parameter)


def halves_in(model: nn.Module) -> list[Half]:
    return [module for module in model.modules() if isinstance(module, Half)]

"""Giving a model the kernels that suit its device."""

import torch
from torch import nn

from bigfair.model.attention import SelfAttention
from bigfair.model.backbones.activated_linear import ActivatedLinear
from bigfair.model.kernels.dropout import CpuDropout, CpuSelfAttention
from bigfair.model.kernels.linear import CpuActivatedLinear, CpuLinear

_ON_A_CPU: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: CpuLinear,
    nn.Dropout: CpuDropout,
    ActivatedLinear: CpuActivatedLinear,
    SelfAttention: CpuSelfAttention,
}


def use_kernels_for(device: torch.device, model: nn.Module) -> None:
    """In place. Each module keeps its weights and their names, and changes only its class."""
    if device.type == "cpu":
        for module in model.modules():
            module.__class__ = _ON_A_CPU.get(type(module), type(module))

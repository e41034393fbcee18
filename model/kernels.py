"""What makes torch faster on a CPU: other linear maps and dropout, and the number of threads."""

import math
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.core.process import usable_cpus
from bigfair.model.attention import SelfAttention

_CORES = torch.get_num_threads()  # torch counts the machine's, whatever a container allows.
_LEVELS = 2**16
_DRAWS_IN_A_WORD = 4


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def onednn_works() -> bool:
    """The operator is private to torch, so any release may drop or change it."""
    inputs, weight = torch.arange(18.0).view(6, 3).split([2, 4])
    example = inputs, weight, torch.arange(4.0)
    try:
        return torch.equal(_onednn_linear(*example), F.linear(*example))
    except (AttributeError, RuntimeError):
        return False


# Older releases of torch lack this call.
_PROCESSOR: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
# torch multiplies fp32 with MKL, which reaches half of oneDNN's speed on an AMD with AVX-512.
_ONEDNN_IS_FASTER = (
    "AMD" in _PROCESSOR.get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and onednn_works()
)
_WORTHWHILE_PRODUCTS = 2**24  # oneDNN spends a millisecond on each new shape.


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            linear(gradient, weight.T) if for_inputs else None,
            linear(rows.T, inputs.flatten(0, -2).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        _ONEDNN_IS_FASTER
        and inputs.is_cpu
        and inputs.dtype == torch.float32
        and inputs.numel() * len(weight) >= _WORTHWHILE_PRODUCTS
        and not torch.is_autocast_enabled("cpu")
    ):
        output: Tensor = OneDnnLinear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
        return output
    return F.linear(inputs, weight, bias)


class CpuLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


def _draw_kept(shape: list[int], dropped: int) -> Tensor:
    source, count = np.random.SFC64(int(torch.randint(2**62, ()))), math.prod(shape)
    draws = source.random_raw(math.ceil(count / _DRAWS_IN_A_WORD)).view(np.uint16)[:count]
    # The backward pass keeps this mask. As bytes it is small, and quicker than as booleans.
    return torch.from_numpy((draws >= dropped).view(np.uint8).reshape(shape))


# As an operator of torch, so that a replayed step draws again.
torch.library.define("bigfair::draw_kept", "(int[] shape, int dropped) -> Tensor")
torch.library.impl("bigfair::draw_kept", "default", _draw_kept)


def dropout(values: Tensor, rate: float) -> Tensor:
    """Like torch's, whose own random draws take a tenth of a step on a CPU.

    It is seeded by torch's generator. The rate is cut to 16 bits.
    """
    dropped = int(rate * _LEVELS)
    kept: Tensor = torch.ops.bigfair.draw_kept.default(values.shape, dropped)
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


_ON_A_CPU: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: CpuLinear,
    nn.Dropout: CpuDropout,
    SelfAttention: CpuSelfAttention,
}


def use_kernels_for(device: torch.device, model: nn.Module) -> None:
    """In place. Each module keeps its weights and their names, and changes only its class."""
    if device.type == "cpu":
        for module in model.modules():
            module.__class__ = _ON_A_CPU.get(type(module), type(module))


def limit_threads(processes: int = 1) -> None:
    """To an equal share of the usable CPUs, unless the user has chosen a number."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(_CORES, usable_cpus()) // processes))

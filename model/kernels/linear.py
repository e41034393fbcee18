"""Linear maps through oneDNN, on the processors where that beats torch's default."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.model.backbones.activated_linear import ActivatedLinear, linear_gradients


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def onednn_is_sound() -> bool:
    """The operator is private to torch, so any release may drop or change it."""
    inputs, weight = torch.arange(18.0).view(6, 3).split([2, 4])
    given = inputs, weight, torch.arange(4.0)
    try:
        return torch.equal(_onednn_linear(*given), F.linear(*given))
    except (AttributeError, RuntimeError):
        return False


_PROCESSOR: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # if torch says
# torch multiplies fp32 with MKL, which reaches half of oneDNN's speed on an AMD with AVX-512.
_ONEDNN_IS_FASTER = (
    "AMD" in _PROCESSOR.get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and onednn_is_sound()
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
        return linear_gradients(gradient, inputs, weight, context.needs_input_grad, linear)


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


class CpuActivatedLinear(ActivatedLinear):
    multiply = staticmethod(linear)

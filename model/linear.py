"""Linear maps that equal torch's to rounding, but take less time or less memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# torch multiplies fp32 with MKL, which reaches half of oneDNN's speed on an AMD with AVX-512.
_ONEDNN_IS_FASTER = (
    "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
)
_WORTHWHILE_PRODUCTS = 2**24  # oneDNN spends a millisecond on each new shape.


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        return _gradients(gradient, inputs, weight, context.needs_input_grad)


def _gradients(
    gradient: Tensor, inputs: Tensor, weight: Tensor, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    rows, (for_inputs, for_weight, for_bias) = gradient.flatten(0, -2), wanted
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


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class ActivatedLinear(nn.Linear):
    """An activation, then a linear map. The backward pass computes the activation again.

    That costs 1% of a layer's time and frees a fifth of its memory, so fewer titles are recomputed.
    """

    def __init__(self, activation: Callable[[Tensor], Tensor], inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.activation = activation

    def forward(self, inputs: Tensor) -> Tensor:
        arguments = inputs, self.weight, self.bias, self.activation
        output: Tensor = _ActivateTwice.apply(*arguments)  # type: ignore[no-untyped-call]
        return output


class _ActivateTwice(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor, activation: Any
    ) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.activation = activation
        return linear(activation(inputs), weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        with torch.enable_grad():
            activated = context.activation(inputs := inputs.detach().requires_grad_())
        wanted = True, *context.needs_input_grad[1:3]
        # Under autocast, the weight is wider than the rest.
        inward, *for_parameters = _gradients(gradient, activated, weight.to(gradient.dtype), wanted)
        return *torch.autograd.grad(activated, inputs, inward), *for_parameters, None

"""An activation and a linear map that keep less for the backward pass than torch's would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Multiply = Callable[..., Tensor]  # with the arguments of F.linear


class ActivatedLinear(nn.Linear):
    """The backward pass computes the activation again.

    That costs 1% of a layer's time and frees a fifth of its memory, so fewer titles are recomputed.
    """

    multiply: Multiply = staticmethod(F.linear)

    def __init__(self, activation: Callable[[Tensor], Tensor], inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.activation = activation

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # The compiler chooses for itself what to keep.
            return F.linear(self.activation(inputs), self.weight, self.bias)
        arguments = inputs, self.weight, self.bias, self.activation, self.multiply
        output: Tensor = _ActivateTwice.apply(*arguments)  # type: ignore[no-untyped-call]
        return output


class _ActivateTwice(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        activation: Callable[[Tensor], Tensor],
        multiply: Multiply,
    ) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.activation = activation
        context.multiply = multiply
        return multiply(activation(inputs), weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        inputs = inputs.detach().requires_grad_()
        with torch.enable_grad():
            activated = context.activation(inputs)
        wanted = True, *context.needs_input_grad[1:3]
        weight = weight.to(gradient.dtype)  # Under autocast, the weight is wider than the rest.
        inward, *for_parameters = linear_gradients(
            gradient, activated, weight, wanted, context.multiply
        )
        return *torch.autograd.grad(activated, inputs, inward), *for_parameters, None, None


def linear_gradients(
    gradient: Tensor, inputs: Tensor, weight: Tensor, wanted: tuple[bool, ...], multiply: Multiply
) -> tuple[Tensor | None, ...]:
    """Those of a linear map's inputs, weight and bias, as far as they are wanted."""
    for_inputs, for_weight, for_bias = wanted
    rows = gradient.flatten(0, -2)
    return (
        multiply(gradient, weight.T) if for_inputs else None,
        multiply(rows.T, inputs.flatten(0, -2).T) if for_weight else None,
        rows.sum(0) if for_bias else None,
    )

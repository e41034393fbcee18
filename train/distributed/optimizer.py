"""torch's own fused optimizers, since DeepSpeed would spend minutes compiling one of its own."""

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from bigfair.train.distributed.flat_weights import POPULARITY, FlatWeights
from bigfair.train.settings import OptimizerSettings


def build_optimizer(weights: FlatWeights, settings: OptimizerSettings) -> Optimizer:
    """Its parameters are in the order of the buffers."""
    usual = [buffer.values for buffer in weights.flat_buffers if buffer.name != POPULARITY]
    groups = [{"params": usual, "lr": settings.lr}]
    # The mix's few weights have far to go, and a language model's rate would never move them.
    if mix := [buffer.values for buffer in weights.flat_buffers if buffer.name == POPULARITY]:
        groups.append({"params": mix, "lr": settings.popularity_lr})
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, fused=True)
    return torch.optim.Adam(groups, fused=True)


def clip_or_skip_next_step(optimizer: Optimizer, clip_norm: float) -> Tensor:
    """Whether the gradient is finite, so that the step will be applied. All stays on the device."""
    gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
    norm = torch.nn.utils.get_total_norm(gradients)
    is_finite = norm < math.inf
    # A fused optimizer takes these two from torch's loss scaler: it divides by the first, and
    # does nothing if the second is 1.
    vars(optimizer).update(
        grad_scale=((norm + 1e-6) / clip_norm).clamp(min=1) if clip_norm else None,
        found_inf=(~is_finite).float(),
    )
    return is_finite


def set_encoder_lr_for_window(
    optimizer: Optimizer, settings: OptimizerSettings, steps: int, whole_window_steps: int
) -> None:
    """For an update from the mean gradient of `steps` steps."""
    # For Adam, theory suggests the square root. That overshot on the data that we could try.
    exponent = 1.0 if settings.optimizer == "sgd" else 0.25
    for_whole_window = settings.encoder_lr or settings.lr * whole_window_steps**exponent
    for group in optimizer.param_groups:
        group["lr"] = for_whole_window * steps / whole_window_steps

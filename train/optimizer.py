"""torch's own optimizers, since DeepSpeed would spend minutes compiling one of its own."""

from collections.abc import Mapping

import torch
from torch import nn

from bigfair.train.settings import TrainSettings


def build_optimizer(
    parameters: Mapping[str, nn.Parameter], settings: TrainSettings
) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters.values(), settings.lr)
    return torch.optim.Adam(parameters.values(), settings.lr, fused=True)


def stand_for(steps: int, optimizer: torch.optim.Optimizer, settings: TrainSettings) -> None:
    """Set the encoder's rate for an update from the mean gradient of `steps` steps."""
    whole = settings.window_steps
    # For Adam, theory suggests the square root. That overshot on the data that we could try.
    usual = settings.lr * (whole if settings.optimizer == "sgd" else whole**0.25)
    for group in optimizer.param_groups:
        group["lr"] = (settings.encoder_lr or usual) * steps / whole

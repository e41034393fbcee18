"""torch's own optimizers, since DeepSpeed would spend minutes compiling one of its own."""

import itertools
from collections.abc import Mapping

import torch
from torch import nn

from bigfair.train.settings import TrainSettings


def build_optimizer(
    parameters: Mapping[str, nn.Parameter], settings: TrainSettings
) -> torch.optim.Optimizer:
    # The mix's few weights have far to go, and a language model's rate would never move them.
    runs = itertools.groupby(parameters, key=lambda name: name.startswith("popularity."))
    groups = [
        {
            "params": [parameters[name] for name in names],
            "lr": settings.popularity_lr if mixes else settings.lr,
        }
        for mixes, names in runs
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups)
    return torch.optim.Adam(groups, fused=True)


def set_encoder_lr_for_window(
    steps: int, optimizer: torch.optim.Optimizer, settings: TrainSettings
) -> None:
    """Set the encoder's rate for an update from the mean gradient of `steps` steps."""
    whole = settings.window_steps
    # For Adam, theory suggests the square root. That overshot on the data that we could try.
    usual = settings.lr * (whole if settings.optimizer == "sgd" else whole**0.25)
    for group in optimizer.param_groups:
        group["lr"] = (settings.encoder_lr or usual) * steps / whole

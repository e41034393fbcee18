"""Updating the weights from one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bigfair.model.backbones.half import halves_in
from bigfair.model.kernels import use_kernels_for
from bigfair.model.losses import Objective
from bigfair.model.network import Network
from bigfair.model.registry import find_loss
from bigfair.train.data.batches import Batch, BatchShape
from bigfair.train.data.frozen_cache import FrozenCache
from bigfair.train.data.transfer import TensorBundle
from bigfair.train.distributed.engine import Engine
from bigfair.train.distributed.flat_weights import FlatWeights
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.settings import TrainSettings
from bigfair.train.step.forward import LossHead, Step, TitlePass
from bigfair.train.step.replay import RecordedStep, record_steps


def step_of(
    network: Network,
    cache: FrozenCache | None,
    ranks: Ranks,
    kept_tokens: int,
    dtype: torch.dtype,
    settings: TrainSettings,
) -> tuple[Step, FlatWeights]:
    """The network's weights move into flat buffers on the device."""
    use_kernels_for(ranks.device, network)
    states_dtype = next((half.input_dtype(dtype) for half in halves_in(network)), dtype)
    titles = TitlePass(network.news, cache, kept_tokens, states_dtype)
    added = {name: (find_loss(name), weight) for name, weight in settings.loss_terms.items()}
    objective = Objective(added)
    head = LossHead(network.user, objective, network.popularity)
    weights = FlatWeights(network, ranks.device, dtype, has_decay=settings.weight_decay > 0)
    return Step(titles, head, ranks, settings.seed), weights


@dataclass(frozen=True)
class Outcome:
    """A step's result. It stays on the device until the loop logs it."""

    losses: Tensor  # [terms]
    applied: Tensor | bool


class Learner:
    """All ranks call each method together."""

    def __init__(self, step: Step, engine: Engine) -> None:
        self.step, self.engine = step, engine
        self.recorded: dict[BatchShape | None, RecordedStep] = {}

    def record(self, trials: Sequence[TensorBundle[Batch]]) -> bool:
        """From now on, replay the step for batches of these shapes. False if that cannot be."""
        self.recorded = record_steps(self.step, self.engine.module, trials)
        return bool(self.recorded)

    def take(self, bundle: TensorBundle[Batch], number: int, rate_factor: float) -> Outcome:
        compute = self.recorded.get(bundle.content.shape, self._plain)
        losses = self.engine(partial(compute, bundle, number))
        return Outcome(losses.detach(), self.engine.update(losses.sum(), number, rate_factor))

    def _plain(self, bundle: TensorBundle[Batch], number: int) -> Tensor:
        self.engine.module.attach_views()
        return self.step(bundle.to(self.step.ranks.device), number)

    def close(self) -> None:
        self.recorded.clear()
        self.engine.close()

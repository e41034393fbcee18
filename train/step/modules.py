"""A network, arranged into what is updated at every step and what is updated once a window."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bigfair.model.backbones.half import halves_in
from bigfair.model.kernels.selection import use_kernels_for
from bigfair.model.losses import Objective
from bigfair.model.network import Network
from bigfair.model.registry import find_loss
from bigfair.train.data.batches import Window
from bigfair.train.distributed.flat_weights import FlatWeights
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.settings import LossSettings, TrainSettings
from bigfair.train.step.forward import ExactStep, Head, TitlePass
from bigfair.train.step.frozen_cache import FrozenCache


@dataclass(frozen=True)
class StepModules:
    titles: TitlePass
    head: Head
    stepwise: FlatWeights  # everything on the exact path, and otherwise the head
    encoder: FlatWeights | None = None  # with windows

    @classmethod
    def of(
        cls,
        network: Network,
        cache: FrozenCache | None,
        ranks: Ranks,
        kept_tokens: int,
        dtype: torch.dtype,
        settings: TrainSettings,
    ) -> "StepModules":
        """The network's weights move into flat buffers on the device."""
        if not settings.compile:  # The compiler makes its own kernels, from torch's plain ones.
            use_kernels_for(ranks.device, network)
        stored = network.state_dict()  # which leaves out a backbone's fixed weights
        names: dict[Tensor, str] = {
            w: name for name, w in network.named_parameters() if name in stored
        }
        of_states = next((half.input_dtype(dtype) for half in halves_in(network)), dtype)
        titles = TitlePass(network.news, cache, ranks, kept_tokens, settings.seed, of_states)
        head = Head(network.user, settings.seed, _objective(settings), network.popularity)
        if not settings.window:
            whole = FlatWeights(ExactStep(titles, head), names, ranks.device, dtype)
            return cls(titles, head, whole)
        head.projection = network.news.give_up_projection()
        # A head's step is all calls and no arithmetic. In fp32 it needs no loss scaler, whose
        # checks would make the host wait for the device.
        stepwise = FlatWeights(head, names, ranks.device, torch.float32)
        return cls(titles, head, stepwise, FlatWeights(titles, names, ranks.device, dtype))

    @property
    def flat_weights(self) -> list[FlatWeights]:
        return [self.stepwise, self.encoder] if self.encoder else [self.stepwise]

    def first_losses(self, window: Window, step: int) -> Tensor:
        """Those of a window's first batch, with a gradient for every weight."""
        if self.encoder:
            batch = window.batches[0]
            vectors = self.encoder(window, step).float().index_select(0, batch.places)
            losses: Tensor = self.stepwise(vectors, batch, step)
        else:
            losses = self.stepwise(window, step)
        return losses


def _objective(settings: LossSettings) -> Objective:
    added = {name: (find_loss(name), weight) for name, weight in settings.loss_terms.items()}
    return Objective(settings.student_loss, settings.cold_weight, added)

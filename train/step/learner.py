"""Updating the weights: all of them at every step, or the news encoder's only once a window."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bigfair.model.backbones.half import halves_in
from bigfair.model.kernels import use_kernels_for
from bigfair.model.losses import Objective
from bigfair.model.network import Network, Weights
from bigfair.model.registry import find_loss
from bigfair.train.data.batches import Window
from bigfair.train.distributed.deepspeed_config import unsharded_in_fp32
from bigfair.train.distributed.engine import Counters, Engine, EngineState
from bigfair.train.distributed.flat_weights import FlatWeights
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.settings import TrainSettings
from bigfair.train.step.forward import ExactStep, LossHead, TitlePass
from bigfair.train.step.frozen_cache import FrozenCache

_MOST_RETRIES = 16  # Each halves the loss scale.


@dataclass(frozen=True)
class StepModules:
    """A network, split into what is updated at every step and what is updated once a window."""

    titles: TitlePass
    head: LossHead
    stepwise: FlatWeights  # the whole network, or with windows only the head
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
        states_dtype = next((half.input_dtype(dtype) for half in halves_in(network)), dtype)
        titles = TitlePass(network.news, cache, ranks, kept_tokens, settings.seed, states_dtype)
        added = {name: (find_loss(name), weight) for name, weight in settings.loss_terms.items()}
        objective = Objective(settings.student_loss, settings.cold_weight, added)
        head = LossHead(network.user, settings.seed, objective, network.popularity)
        if not settings.window:
            whole = FlatWeights(ExactStep(titles, head), names, ranks.device, dtype)
            return cls(titles, head, whole)
        head.projection = network.news.give_up_projection()
        # The head's time goes to calls, not to arithmetic. In fp32 it needs no loss scaler, whose
        # checks would make the host wait for the device.
        stepwise = FlatWeights(head, names, ranks.device, torch.float32)
        return cls(titles, head, stepwise, FlatWeights(titles, names, ranks.device, dtype))

    @property
    def flat_weights(self) -> list[FlatWeights]:
        return [self.stepwise, self.encoder] if self.encoder else [self.stepwise]

    def first_losses(self, window: Window, step: int) -> Tensor:
        """The losses of a window's first batch, with a gradient for every weight."""
        if self.encoder:
            batch = window.batches[0]
            vectors = self.encoder(window, step).float().index_select(0, batch.places)
            losses: Tensor = self.stepwise(vectors, batch, step)
        else:
            losses = self.stepwise(window, step)
        return losses


@dataclass(frozen=True)
class Outcome:
    """The result of a window's steps. It stays on the device until the loop logs it."""

    losses: Tensor  # [steps, terms]
    applied: Tensor | bool  # for each step, or for all
    retries: int = 0  # of the encoder's update, after an overflow

    def read(self) -> list[tuple[list[float], bool]]:
        """Each step's losses, and whether it was applied. This waits for the device."""
        applied = torch.as_tensor(self.applied).expand(len(self.losses))
        return list(zip(self.losses.tolist(), applied.tolist(), strict=True))


class Learner:
    """Owns the DeepSpeed engines: one, or with windows two. All ranks call each method together."""

    def __init__(
        self,
        modules: StepModules,
        ranks: Ranks,
        settings: TrainSettings,
        config: dict[str, Any],
        state: EngineState,
    ) -> None:
        self.modules = modules
        self._ranks = ranks
        self._settings = settings
        self._encoder: Engine | None = None
        if modules.encoder:
            # With one engine, Adam's momentum would move the encoder between its updates.
            self._encoder = Engine(modules.encoder, settings, config)
            self._encoder.restore(state, state.encoder_counters)
            # Every rank computes the head's whole gradient, so its steps need no message.
            self._stepwise = Engine(
                modules.stepwise, settings, unsharded_in_fp32(config), averages_ranks=False
            )
        else:
            self._stepwise = Engine(modules.stepwise, settings, config)
        self._stepwise.restore(state, state.counters)
        self._engines = [each for each in (self._encoder, self._stepwise) if each]

    def take(self, window: Window, first_step: int) -> Outcome:
        if not self._encoder:
            return take_exact_step(self._stepwise, window, first_step)
        self._set_encoder_lr(self._encoder, len(window.batches))
        outcome = take_window(self._encoder, self._stepwise, window, first_step)
        # GPUs may round the same sum differently, and the ranks' heads must not drift apart.
        for buffer in self.modules.stepwise.parameters():
            self._ranks.copy_from_leader(buffer.data)
        return outcome

    def _set_encoder_lr(self, encoder: Engine, steps: int) -> None:
        """For an update from the mean gradient of `steps` steps, which may be a short window."""
        settings = self._settings
        # For Adam, theory suggests the square root. That overshot on the data that we could try.
        exponent = 1.0 if settings.optimizer == "sgd" else 0.25
        for_whole_window = settings.encoder_lr or settings.lr * settings.window_steps**exponent
        for group in encoder.optimizer.param_groups:
            group["lr"] = for_whole_window * steps / settings.window_steps

    @property
    def loss_names(self) -> list[str]:
        return self.modules.head.loss_names

    @property
    def loss_scale(self) -> float:
        return (self._encoder or self._stepwise).loss_scale

    def weights(self) -> Weights:
        """The fp32 master weights."""
        return {name: tensor for each in self._engines for name, tensor in each.weights().items()}

    def state(self) -> EngineState:
        moments: dict[str, Weights] = {}
        for engine in self._engines:
            for moment, tensors in engine.moments().items():
                moments.setdefault(moment, {}).update(tensors)
        encoder = self._encoder.counters() if self._encoder else Counters()
        return EngineState(self.weights(), moments, self._stepwise.counters(), encoder)

    def close(self) -> None:
        for engine in self._engines:
            engine.close()


def take_exact_step(model: Engine, window: Window, step: int) -> Outcome:
    losses = model(window, step)
    return Outcome(losses.detach()[None], model.update(losses.sum()))


def take_window(encoder: Engine, head: Engine, window: Window, first_step: int) -> Outcome:
    """Train the head step by step against fixed vectors, then give the encoder their gradient."""
    vectors = encoder(window, first_step)
    outcome, gradient = _train_head(head, vectors.detach().float(), window, first_step)
    applied = encoder.update((vectors.float() * gradient).sum())
    retries = 0
    # An overflow must not cost the whole window. The loss scaler has message the host of it already.
    while encoder.scales_loss and not applied and retries < _MOST_RETRIES:
        retries += 1
        applied = encoder.update((encoder(window, first_step).float() * gradient).sum())
    return Outcome(outcome.losses, outcome.applied & applied, retries)


def _train_head(
    head: Engine, vectors: Tensor, window: Window, first_step: int
) -> tuple[Outcome, Tensor]:
    """Also returns the vectors' gradient, as a mean over the steps that were applied."""
    gradient, zero = torch.zeros_like(vectors), vectors.new_zeros(())
    losses, applied = [], []
    for step, batch in enumerate(window.batches, first_step):
        own = vectors.index_select(0, batch.places).requires_grad_()
        terms = head(own, batch, step)
        was_applied = torch.as_tensor(head.update(terms.sum()))
        assert own.grad is not None
        gradient.index_add_(0, batch.places, torch.where(was_applied, own.grad, zero))
        losses.append(terms.detach())
        applied.append(was_applied)
    steps_applied = torch.stack(applied)
    return Outcome(torch.stack(losses), steps_applied), gradient / steps_applied.sum().clamp(min=1)

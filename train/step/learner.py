"""A run's one or two DeepSpeed engines, behind one face."""

from typing import Any

from torch import nn

from bigfair.model.losses import Objective
from bigfair.model.network import Network, Weights
from bigfair.model.registry import find_loss
from bigfair.train.data.batches import Window
from bigfair.train.distributed.engine import Counters, Engine, EngineState
from bigfair.train.distributed.optimizer import build_optimizer, set_encoder_lr_for_window
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.settings import TrainSettings
from bigfair.train.step.forward import ExactStep, Head, MemoryPlan, TitlePass
from bigfair.train.step.frozen_cache import FrozenCache
from bigfair.train.step.windows import StepResult, take_step, take_window


class Updates:
    """All ranks call each method together."""

    def __init__(
        self,
        network: Network,
        cache: FrozenCache | None,
        ranks: Ranks,
        memory: MemoryPlan,
        settings: TrainSettings,
        config: dict[str, Any],
        state: EngineState,
    ) -> None:
        network.load_state_dict(state.weights)
        named = dict(network.named_parameters())
        titles = TitlePass(network.news, cache, ranks, memory, settings.seed)
        added = {name: (find_loss(name), weight) for name, weight in settings.loss_terms.items()}
        objective = Objective(settings.student_loss, settings.cold_weight, added)
        head = Head(network.user, settings.seed, objective, network.popularity)
        self.loss_names, self._settings = objective.names, settings

        def engine(module: nn.Module, counters: Counters) -> Engine:
            own = {id(parameter) for parameter in module.parameters()}
            parameters = {name: each for name, each in named.items() if id(each) in own}
            optimizer = build_optimizer(parameters, settings)
            started = Engine(module, parameters, optimizer, config, settings.deepspeed_config)
            started.restore(state, counters)
            return started

        # With one engine, Adam's momentum would move the encoder between its updates.
        self._encoder: Engine | None = None
        if settings.window:
            head.projection = network.news.give_up_projection()
            self._encoder = engine(titles, state.encoder_counters)
        self._stepwise = engine(head if self._encoder else ExactStep(titles, head), state.counters)
        self._engines = [each for each in (self._encoder, self._stepwise) if each]

    def take(self, window: Window, first_step: int) -> list[StepResult]:
        if self._encoder:
            set_encoder_lr_for_window(len(window.batches), self._encoder.optimizer, self._settings)
            return take_window(self._encoder, self._stepwise, window, first_step)
        return [take_step(self._stepwise, window, first_step)]

    @property
    def loss_scale(self) -> float:
        return self._stepwise.loss_scale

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

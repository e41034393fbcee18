"""A run's one or two DeepSpeed engines, behind one face."""

from typing import Any

from bigfair.model.network import Weights
from bigfair.train.data.batches import Window
from bigfair.train.distributed.deepspeed_config import unsharded_in_fp32
from bigfair.train.distributed.engine import Counters, Engine, EngineState
from bigfair.train.distributed.optimizer import set_encoder_lr_for_window
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.settings import TrainSettings
from bigfair.train.step.modules import StepModules
from bigfair.train.step.windows import Outcome, take_exact_step, take_window


class Learner:
    """All ranks call each method together."""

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
        set_encoder_lr_for_window(
            self._encoder.optimizer,
            self._settings,
            len(window.batches),
            self._settings.window_steps,
        )
        outcome = take_window(self._encoder, self._stepwise, window, first_step)
        # GPUs may round the same sum differently, and the ranks' heads must not drift apart.
        for buffer in self.modules.stepwise.parameters():
            self._ranks.copy_from_leader(buffer.data)
        return outcome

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

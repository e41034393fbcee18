"""The DeepSpeed engine that takes every step, and its state as plain, unsharded tensors.

DeepSpeed's own checkpoints are pickles that are tied to a number of ranks. Whole fp32 tensors
load under any ZeRO stage and world size, and can be stored as safetensors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import deepspeed
import torch
from deepspeed import utils as sharded
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from bigfair.core.errors import InputError
from bigfair.model.network import Weights
from bigfair.train.settings import TrainSettings
from bigfair.train.step import Batch, TrainingStep

MOMENTS = ("exp_avg", "exp_avg_sq")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class EngineState:
    weights: Weights
    moments: dict[str, Weights] = field(default_factory=dict)
    updates: int = 0
    scaler: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    losses: list[float]
    applied: bool


class Engine:
    def __init__(
        self,
        step: TrainingStep,
        settings: TrainSettings,
        config: dict[str, Any],
        state: EngineState,
    ) -> None:
        step.network.load_state_dict(state.weights)
        self.loss_names = step.loss_names
        self._parameters: dict[str, Any] = dict(step.network.named_parameters())
        self._optimizer = _optimizer(step, settings)
        self._engine = _initialize(step, self._optimizer, config, settings)
        self._stage = self._engine.zero_optimization_stage()
        self._updates = state.updates
        self._restore(state)

    def step(self, batch: Batch, number: int) -> StepResult:
        """One update. It is skipped if the loss, or an fp16 gradient, is not finite."""
        losses = self._engine(batch, number)
        applied = False
        # In fp16 the loss scaler must see such a step, and skips it. Elsewhere nothing would.
        if self._engine.fp16_enabled() or losses.isfinite().all():
            # Without ZeRO, DeepSpeed divides gradients by the loss scale but never applies it.
            self._engine.backward(losses.sum() * (1.0 if self._stage else self.loss_scale))
            self._engine.step()
            applied = self._engine.was_step_applied()
        self._updates += applied
        return StepResult(losses.tolist(), applied)

    @property
    def loss_scale(self) -> float:
        return float(self._scaler.cur_scale) if self._scaler else 1.0

    def weights(self) -> Weights:
        """The fp32 master weights. All ranks must call this together."""
        return self._gather(None)

    def state(self) -> EngineState:
        """All ranks must call this together."""
        has_moments = self._updates and isinstance(self._optimizer, torch.optim.Adam)
        moments = {name: self._gather(name) for name in MOMENTS if has_moments}
        names = [name for name in _SCALER_FIELDS if hasattr(self._scaler, name)]
        scaler = {name: getattr(self._scaler, name) for name in names}
        return EngineState(self.weights(), moments, self._updates, scaler)

    def close(self) -> None:
        self._engine.destroy()

    @property
    def _scaler(self) -> Any:
        if not self._engine.fp16_enabled():
            return None
        wrapper = self._engine.optimizer
        return wrapper.loss_scaler if self._stage else wrapper.loss_scale_config

    def _masters(self) -> list[Tensor]:
        """What the optimizer updates: one tensor a parameter, or ZeRO's flat partitions."""
        if self._stage == 3:
            return list(self._engine.optimizer.fp32_partitioned_groups_flat)
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def _unsharded(self, moment: str | None) -> Iterator[Tensor]:
        for master in self._masters():
            yield self._optimizer.state[master][moment] if moment else master.data

    def _gather(self, moment: str | None) -> Weights:
        parameters = self._parameters.values()
        if not self._stage:
            tensors = self._unsharded(moment)
        elif moment:
            tensors = (sharded.safe_get_full_optimizer_state(p, moment) for p in parameters)
        else:
            tensors = (sharded.safe_get_full_fp32_param(p) for p in parameters)
        pairs = zip(self._parameters, tensors, strict=True)
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in pairs}

    def _restore(self, state: EngineState) -> None:
        # DeepSpeed made its masters from weights that it had already rounded to half precision.
        self._scatter(state.weights, None)
        if not self._stage:
            self._optimizer.state.clear()  # DeepSpeed's empty trial step would count as an update.
        if state.moments:
            for master in self._masters():
                self._optimizer.state[master] = {
                    "step": torch.tensor(float(state.updates), device=master.device),
                    **{name: torch.zeros_like(master) for name in MOMENTS},
                }
            if self._stage in (1, 2):
                self._engine.optimizer._lazy_init_hp_params_optimizer_state()
            for name, values in state.moments.items():
                self._scatter(values, name)
        if self._scaler:
            vars(self._scaler).update(state.scaler, raise_error_at_min_scale=False)

    def _scatter(self, values: Weights, moment: str | None) -> None:
        if not self._stage:
            for name, target in zip(self._parameters, self._unsharded(moment), strict=True):
                target.copy_(values[name])
            return
        for name, parameter in self._parameters.items():
            if self._stage < 3:
                parameter.set_full_hp_param(values[name], moment)
            else:
                self._engine.optimizer.set_local_hp_param(
                    _own_part(values[name]), parameter, moment
                )


def _own_part(whole: Tensor) -> Tensor:
    """This rank's ZeRO 3 partition. DeepSpeed's own setter fails where sizes do not divide."""
    rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
    size = math.ceil(whole.numel() / count)
    padded = nn.functional.pad(whole.flatten(), (0, size * count - whole.numel()))
    return padded.view(count, -1)[rank]


def _optimizer(module: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """torch's own, since DeepSpeed would spend minutes compiling one named in its configuration."""
    if settings.optimizer == "sgd":
        return torch.optim.SGD(module.parameters(), settings.lr)
    return torch.optim.Adam(module.parameters(), settings.lr, fused=True)


def _initialize(
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    config: dict[str, Any],
    settings: TrainSettings,
) -> Any:
    # This CPU helper is compiled at start-up too, and a killed build leaves a lock behind.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if get_accelerator().device_name() == "cpu":
        # torch computes fp16 on any CPU, if slowly. That lets the real loss scaler be tested.
        get_accelerator().is_fp16_supported = lambda: True
    try:
        return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    except (ValueError, AssertionError, TypeError) as error:
        if not settings.deepspeed_config:
            raise
        raise InputError(f"{settings.deepspeed_config}: DeepSpeed refuses it: {error}") from error

"""A DeepSpeed engine, and its state as plain, unsharded tensors.

DeepSpeed's own checkpoints are pickles that are tied to a number of ranks. Whole fp32 tensors
load under any ZeRO stage and world size, and can be stored as safetensors.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import deepspeed
import torch
from deepspeed import utils as sharded
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from bigfair.core.errors import InputError
from bigfair.model.network import Weights
from bigfair.store.records import Record

MOMENTS = ("exp_avg", "exp_avg_sq")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Counters(Record):
    updates: int = 0
    scaler: dict[str, Any] = {}


@dataclass(frozen=True)
class EngineState:
    weights: Weights
    moments: dict[str, Weights] = field(default_factory=dict)
    counters: Counters = field(default_factory=Counters)
    encoder_counters: Counters = field(default_factory=Counters)  # if it has an engine of its own


class Engine:
    def __init__(
        self,
        module: nn.Module,
        parameters: Mapping[str, Any],
        optimizer: torch.optim.Optimizer,
        config: dict[str, Any],
        config_file: str | None,
    ) -> None:
        """`parameters` are the module's by their stored names, in the optimizer's order."""
        self._parameters, self.optimizer = parameters, optimizer
        self._engine = _initialize(module, optimizer, config, config_file)
        self._stage = self._engine.zero_optimization_stage()
        self._updates = 0

    def __call__(self, *inputs: object) -> Tensor:
        output: Tensor = self._engine(*inputs)
        return output

    def update(self, loss: Tensor) -> bool:
        """False if it was skipped, because the loss or an fp16 gradient was not finite."""
        # In fp16 the loss scaler must see such a step, and skips it. Elsewhere nothing would.
        if not (self._engine.fp16_enabled() or loss.isfinite()):
            return False
        # Without ZeRO, DeepSpeed divides gradients by the loss scale but never applies it.
        self._engine.backward(loss * (1.0 if self._stage else self.loss_scale))
        self._engine.step()
        applied: bool = self._engine.was_step_applied()
        self._updates += applied
        return applied

    @property
    def loss_scale(self) -> float:
        return float(self._scaler.cur_scale) if self._scaler else 1.0

    def weights(self) -> Weights:
        """The fp32 master weights. All ranks must call this together."""
        return self._gather(None)

    def moments(self) -> dict[str, Weights]:
        """All ranks must call this together."""
        has_moments = self._updates and isinstance(self.optimizer, torch.optim.Adam)
        if not has_moments:
            return {}
        self._link_moments()
        return {name: self._gather(name) for name in MOMENTS}

    def counters(self) -> Counters:
        names = [name for name in _SCALER_FIELDS if hasattr(self._scaler, name)]
        scaler = {name: getattr(self._scaler, name) for name in names}
        return Counters(updates=self._updates, scaler=scaler)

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
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]

    def _link_moments(self) -> None:
        """ZeRO 1 and 2 link them after the first group's first step, and so miss later groups."""
        if self._stage in (1, 2):
            self._engine.optimizer._hp_optimizer_states_linked = False
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def _unsharded(self, moment: str | None) -> Iterator[Tensor]:
        for master in self._masters():
            yield self.optimizer.state[master][moment] if moment else master.data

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

    def restore(self, state: EngineState, counters: Counters) -> None:
        self._updates = counters.updates
        # DeepSpeed made its masters from weights that it had already rounded to half precision.
        self._scatter(state.weights, None)
        if not self._stage:
            self.optimizer.state.clear()  # DeepSpeed's empty trial step would count as an update.
        if state.moments and counters.updates:
            for master in self._masters():
                self.optimizer.state[master] = {
                    "step": torch.tensor(float(counters.updates), device=master.device),
                    **{name: torch.zeros_like(master) for name in MOMENTS},
                }
            self._link_moments()
            for name, values in state.moments.items():
                self._scatter(values, name)
        if self._scaler:
            vars(self._scaler).update(counters.scaler, raise_error_at_min_scale=False)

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


def _initialize(
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    config: dict[str, Any],
    config_file: str | None,
) -> Any:
    # This CPU helper is compiled at start-up too, and a killed build leaves a lock behind.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if get_accelerator().device_name() == "cpu":
        # torch computes fp16 on any CPU, if slowly. That lets the real loss scaler be tested.
        get_accelerator().is_fp16_supported = lambda: True
    try:
        return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    except (ValueError, AssertionError, TypeError) as error:
        if not config_file:
            raise
        raise InputError(f"{config_file}: DeepSpeed refuses it: {error}") from error

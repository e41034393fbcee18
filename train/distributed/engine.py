"""DeepSpeed's configuration, its engine, and that engine's state as plain, unsharded tensors.

DeepSpeed's own checkpoints are pickles that are tied to a number of ranks. Whole fp32 tensors
load under any ZeRO stage and world size, and can be stored as safetensors.
"""

import difflib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import deepspeed
import torch
from deepspeed import utils as sharded
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from bigfair.core.errors import InputError
from bigfair.model.network import Weights
from bigfair.train.distributed.devices import resolve_precision
from bigfair.train.distributed.flat_weights import (
    POPULARITY,
    UNDECAYED,
    FlatWeights,
    refuse_library,
)
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.settings import OptimizerSettings, TrainSettings

# What a file may not change, and what to set instead.
_OURS = {
    "train_batch_size": "--batch-size",
    "train_micro_batch_size_per_gpu": "micro_batch_tokens in --config",
    "gradient_accumulation_steps": "micro_batch_tokens in --config",
    "gradient_clipping": "clip_norm in --config",
    "optimizer": "--lr",
    "scheduler": "--warmup",
}
_SECTIONS = ("zero_optimization", "fp16", "bf16")
# Gradients travel while the backward pass goes on. A replayed one hands over all of them at once,
# so there each goes only to the rank that updates it: fewer bytes, but DeepSpeed waits for each.
_OVERLAPPED, _TO_OWNERS = {"overlap_comm": True}, {"use_multi_rank_bucket_allreduce": False}

MOMENTS = ("exp_avg", "exp_avg_sq")
# The running mean of the weights lies beside Adam's moments, so ZeRO shards and gathers it alike.
MEAN = "mean"
# Step t counts in it about as t to this power, so it follows a run of any length by a fifth.
_MEAN_POWER = 3
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_LINKING = ("_hp_optimizer_states_linked", "_lazy_init_hp_params_optimizer_state")
_NEEDED_TO_SAVE = {0: (), 1: _LINKING, 2: _LINKING, 3: ("fp32_partitioned_groups_flat",)}


def deepspeed_config(settings: TrainSettings, device: torch.device, ranks: int) -> dict[str, Any]:
    """The user's file decides precision and ZeRO stage only where no flag does."""
    theirs = _read(Path(settings.deepspeed_config), settings) if settings.deepspeed_config else {}
    zero, fp16, bf16 = (theirs.get(section, {}) for section in _SECTIONS)
    precision: str = settings.precision
    if precision == "auto":
        precision = "fp16" if fp16.get("enabled") else "bf16" if bf16.get("enabled") else "auto"
    precision = resolve_precision(precision, device)
    stage = settings.zero_stage
    if stage is None:
        sharded = device.type == "cuda" or ranks > 1 or "offload_optimizer" in zero
        stage = zero.get("stage", 2 if sharded else 0)
    # DeepSpeed's default buckets would take 2 GB each, far more than these models' gradients.
    buckets = {"reduce_bucket_size": 2**24, "allgather_bucket_size": 2**24}
    traffic = {}
    if stage in (1, 2) and ranks > 1:
        traffic = _TO_OWNERS if settings.compile else _OVERLAPPED
    fixed = {
        "stage": stage,
        # Kernels are fastest, and round alike, if a buffer begins where a tensor of its own would.
        "parameter_alignment": True,
        # ZeRO 3 would replace F.linear, for as long as the process lives, by one that rounds
        # differently. It saves nothing where weights are views of flat buffers.
        "memory_efficient_linear": False,
    }
    return {
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},  # It waits for the device twice a step.
        "zero_force_ds_cpu_optimizer": False,
        **theirs,
        # The batch is global and split by title, so DeepSpeed sees one item on each rank.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.clip_norm,
        "zero_optimization": buckets | traffic | zero | fixed,
        "fp16": {"initial_scale_power": 12} | fp16 | {"enabled": precision == "fp16"},
        "bf16": bf16 | {"enabled": precision == "bf16"},
    }


def stage_of(config: dict[str, Any]) -> int:
    return cast(int, config["zero_optimization"]["stage"])


def autocasts(config: dict[str, Any]) -> bool:
    return bool(config.get("torch_autocast", {}).get("enabled"))


def precision_of(config: dict[str, Any]) -> str:
    return next((name for name in ("fp16", "bf16") if config[name]["enabled"]), "fp32")


def _read(path: Path, settings: TrainSettings) -> dict[str, Any]:
    try:
        # Files written for Hugging Face's trainer say "auto" for what the trainer should decide.
        config = json.loads(
            path.read_bytes(),
            object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v != "auto"},
        )
        if not isinstance(config, dict):
            raise ValueError("it is not an object")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check --deepspeed-config.") from error
    except ValueError as error:
        raise InputError(f"{path} is not a DeepSpeed configuration in JSON: {error}.") from error
    agreeing = {
        "train_batch_size": settings.batch_size,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.clip_norm,
    }
    for key, value in config.items():
        if key in _OURS and value != agreeing.get(key):
            raise InputError(f"{path}: bigfair sets {key} itself. Remove it and use {_OURS[key]}.")
        if key in _SECTIONS and not isinstance(value, dict):
            raise InputError(f"{path}: {key} must be an object, as in DeepSpeed's documentation.")
        # DeepSpeed ignores a section that it does not know.
        if key not in _SECTIONS and (
            close := difflib.get_close_matches(key.lower(), _SECTIONS, 1, 0.8)
        ):
            raise InputError(f"{path}: DeepSpeed has no section {key}. Did you mean {close[0]}?")
    if "nvme" in json.dumps(config.get("zero_optimization", {})):
        raise InputError(f"{path}: offload to NVMe is not supported. Offload to the CPU.")
    return {key: value for key, value in config.items() if key not in _OURS}


@dataclass(frozen=True)
class EngineState:
    weights: Weights  # the fp32 masters
    moments: dict[str, Weights] = field(default_factory=dict)
    updates: int = 0
    scaler: dict[str, Any] = field(default_factory=dict)


class Engine:
    """All ranks call each method together."""

    def __init__(
        self, module: FlatWeights, settings: TrainSettings, ranks: Ranks, state: EngineState
    ) -> None:
        config = deepspeed_config(settings, ranks.device, ranks.count)
        self.module, self._settings, self._ranks = module, settings, ranks
        self._optimizer = build_optimizer(module, settings)
        self._rates = [group["lr"] for group in self._optimizer.param_groups]
        self._stage = stage_of(config)
        precision = precision_of(config)
        # ZeRO and half precision skip a gradient that is not finite. With neither, DeepSpeed would
        # apply it, and its clipping would wait for the device.
        self._clips_itself = precision == "fp32" and not (self._stage or autocasts(config))
        if self._clips_itself:
            config["gradient_clipping"] = 0.0
        self._engine = _initialize(module, self._optimizer, config, settings.deepspeed_config)
        wrapper = self._engine.optimizer
        require_savable(wrapper, self._stage)
        self._scaler: Any = None
        if precision == "fp16":
            self._scaler = wrapper.loss_scaler if self._stage else wrapper.loss_scale_config
            vars(self._scaler).update(state.scaler, raise_error_at_min_scale=False)
            # ZeRO 1 and 2 see an overflow in the norm too, with no more passes, messages or waiting.
            if getattr(wrapper, "compute_grad_norm", False):
                wrapper.check_grad_overflow = wrapper.cpu_offload
        self._has_checked_scaling, self._share_in_mean = False, 1.0
        if settings.average_weights:
            self._optimizer.register_step_post_hook(self._add_to_mean)
        self._updates: Tensor | int = state.updates
        self._restore(state)

    def learn(
        self, compute: Callable[[], Tensor], step: int, rate_factor: float
    ) -> tuple[Tensor, Tensor | bool]:
        """Update the weights by the sum of the losses that `compute` gives.

        Returns those, and whether the gradient was finite and so applied. Both stay on the device.
        """
        losses: Tensor = self._engine(compute)
        loss = losses.sum()
        if self._scaler and not self._stage:
            # Without ZeRO, DeepSpeed divides gradients by the loss scale but never applies it.
            if not self._has_checked_scaling:
                loss.register_hook(partial(_require_scaled_once, loss_scale=self.loss_scale))
                self._has_checked_scaling = True
            loss = loss * self.loss_scale
        self._engine.backward(loss, scale_wrt_gas=False)
        self.module.drop_views()
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_factor
        self._share_in_mean = (_MEAN_POWER + 1) / (_MEAN_POWER + step)
        applied: Tensor | bool
        if self._clips_itself:
            applied = clip_or_skip_next_step(self._optimizer, self._settings.clip_norm)
            self._engine.step()
        else:
            self._engine.step()
            applied = self._engine.was_step_applied()
        self._updates = self._updates + applied
        return losses.detach(), applied

    @torch.no_grad()
    def _add_to_mean(self, *_: object) -> None:
        """ZeRO steps the optimizer once for each partition, and only that one has a gradient."""
        for master in _parameters_of(self._optimizer):
            if master.grad is not None:
                state = self._optimizer.state[master]
                if MEAN not in state:
                    state[MEAN] = master.detach().clone()
                state[MEAN].lerp_(master, self._share_in_mean)

    @property
    def loss_scale(self) -> float:
        return float(self._scaler.cur_scale) if self._scaler else 1.0

    def checkpoint(self) -> Weights:
        """The weights to validate and keep."""
        has_mean = self._settings.average_weights and int(self._updates)
        return self._gather(MEAN if has_mean else None) | self.module.untuned

    def state(self) -> EngineState:
        names = [*MOMENTS] if self._settings.optimizer == "adam" else []
        names += [MEAN] if self._settings.average_weights else []
        weights = self._gather(None) | self.module.untuned
        updates = int(self._updates)
        moments = {name: self._gather(name) for name in names if updates}
        scaler = {n: getattr(self._scaler, n) for n in _SCALER_FIELDS if hasattr(self._scaler, n)}
        return EngineState(weights, moments, updates, scaler)

    def close(self) -> None:
        self._engine.destroy()

    def _restore(self, state: EngineState) -> None:
        # DeepSpeed made its masters from weights that it had already rounded to half precision.
        self._scatter(state.weights, None)
        if not self._stage:
            self._optimizer.state.clear()  # DeepSpeed's empty trial step would count as an update.
        if state.moments and state.updates:
            masters = _parameters_of(self._optimizer)
            if self._stage == 3:
                masters = self._engine.optimizer.fp32_partitioned_groups_flat
            for master in masters:
                self._optimizer.state[master] = {
                    "step": torch.tensor(float(state.updates), device=master.device),
                    **{name: torch.zeros_like(master) for name in state.moments},
                }
            self._link_moments()
            for name, values in state.moments.items():
                self._scatter(values, name)

    def _link_moments(self) -> None:
        """ZeRO 1 and 2 link them after the first group's first step, and so miss later groups."""
        if self._stage in (1, 2):
            self._engine.optimizer._hp_optimizer_states_linked = False
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def _unsharded(self, number: int, moment: str | None) -> Tensor:
        """Without ZeRO, the optimizer has one master for each buffer."""
        master = _parameters_of(self._optimizer)[number]
        return self._optimizer.state[master][moment] if moment else master.data

    def _gather(self, moment: str | None) -> Weights:
        """A moment, or else the master weights, whole and under their stored names."""
        named: Weights = {}
        if moment:
            self._link_moments()
        for number, buffer in enumerate(self.module.flat_buffers):
            if not self._stage:
                named |= buffer.named(self._unsharded(number, moment))
            elif moment:
                named |= buffer.named(sharded.safe_get_full_optimizer_state(buffer.values, moment))
            else:
                named |= buffer.named(sharded.safe_get_full_fp32_param(buffer.values))
        return named

    def _scatter(self, named: Weights, moment: str | None) -> None:
        for number, buffer in enumerate(self.module.flat_buffers):
            flat, parameter = buffer.flattened(named), cast(Any, buffer.values)
            if not self._stage:
                self._unsharded(number, moment).copy_(flat)
            elif self._stage < 3:
                parameter.set_full_hp_param(flat, moment)
            else:  # DeepSpeed's setter of a whole tensor fails where sizes do not divide.
                count = self._ranks.count
                parts = nn.functional.pad(flat, (0, -len(flat) % count)).view(count, -1)
                self._engine.optimizer.set_local_hp_param(
                    parts[self._ranks.rank], parameter, moment
                )


def _initialize(
    module: nn.Module, optimizer: Optimizer, config: dict[str, Any], config_file: str | None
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


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def build_optimizer(weights: FlatWeights, settings: OptimizerSettings) -> Optimizer:
    """One of torch's fused optimizers, since DeepSpeed would spend minutes compiling its own.

    Its parameters are in the order of the buffers.
    """
    usual = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    special = {
        UNDECAYED: {"lr": settings.lr, "weight_decay": 0.0},
        # The mix's few weights have far to go, and a language model's rate would never move them.
        POPULARITY: {"lr": settings.popularity_lr, "weight_decay": 0.0},
    }
    buffers = weights.flat_buffers
    groups = [{"params": [each.values for each in buffers if each.name not in special], **usual}]
    groups += [{"params": [b.values], **special[b.name]} for b in buffers if b.name in special]
    kind = torch.optim.SGD if settings.optimizer == "sgd" else torch.optim.AdamW
    return kind([group for group in groups if group["params"]], fused=True)


def clip_or_skip_next_step(optimizer: Optimizer, clip_norm: float) -> Tensor:
    """Whether the gradient is finite, so that the step will be applied. All stays on the device."""
    gradients: list[Any] = [each.grad for each in _parameters_of(optimizer)]
    norm = torch.nn.utils.get_total_norm(gradients)
    is_finite = norm < math.inf
    # A fused optimizer takes these two from torch's loss scaler: it divides by the first, and
    # does nothing if the second is 1.
    vars(optimizer).update(
        grad_scale=((norm + 1e-6) / clip_norm).clamp(min=1) if clip_norm else None,
        found_inf=(~is_finite).float(),
    )
    return is_finite


def require_savable(optimizer: Any, stage: int) -> None:
    """Checked as a run starts, which would otherwise fail only at its first save."""
    if missing := [name for name in _NEEDED_TO_SAVE[stage] if not hasattr(optimizer, name)]:
        refuse_library("deepspeed", f"has no {missing[0]}, which saving a state needs")


def _require_scaled_once(gradient_of_loss: Tensor, loss_scale: float) -> None:
    """Adam would hide a loss that is scaled twice or never, and train on in worse precision."""
    if float(gradient_of_loss) != loss_scale:
        scales = f"{float(gradient_of_loss):g} and not by {loss_scale:g}"
        refuse_library("deepspeed", f"multiplies an fp16 loss under ZeRO 0 by {scales}")

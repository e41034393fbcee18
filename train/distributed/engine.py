"""A DeepSpeed engine, and its state as plain, unsharded tensors.

DeepSpeed's own checkpoints are pickles that are tied to a number of ranks. Whole fp32 tensors
load under any ZeRO stage and world size, and can be stored as safetensors.
"""

import difflib
import json
import math
from collections.abc import Callable, Iterator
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
from bigfair.store.documents import Record
from bigfair.train.distributed.devices import resolve_precision
from bigfair.train.distributed.flat_weights import (
    POPULARITY,
    UNDECAYED,
    FlatWeights,
    refuse_library,
)
from bigfair.train.settings import EngineSettings, OptimizerSettings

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
_NO_TIMERS = {"throughput": {"enabled": False}}  # This one waits for the device twice a step.
# The batch is global and split by title, so DeepSpeed sees one item on each rank.
_ONE_ITEM = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
# Gradients travel while the backward pass goes on. A replayed one hands over all of them at once,
# so there each goes only to the rank that updates it: fewer bytes, but DeepSpeed waits for each.
_OVERLAPPED, _TO_OWNERS = {"overlap_comm": True}, {"use_multi_rank_bucket_allreduce": False}


def deepspeed_config(
    settings: EngineSettings, batch_size: int, device: torch.device, ranks: int
) -> dict[str, Any]:
    """The user's file decides precision and ZeRO stage only where no flag does."""
    theirs = _read(settings, batch_size) if settings.deepspeed_config else {}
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
        "timers": _NO_TIMERS,
        "zero_force_ds_cpu_optimizer": False,
        **theirs,
        **_ONE_ITEM,
        "gradient_clipping": settings.clip_norm,
        "zero_optimization": buckets | traffic | zero | fixed,
        "fp16": {"initial_scale_power": 12} | fp16 | {"enabled": precision == "fp16"},
        "bf16": bf16 | {"enabled": precision == "bf16"},
    }


def stage_of(config: dict[str, Any]) -> int:
    stage: int = config["zero_optimization"]["stage"]
    return stage


def autocasts(config: dict[str, Any]) -> bool:
    return bool(config.get("torch_autocast", {}).get("enabled"))


def precision_of(config: dict[str, Any]) -> str:
    return next((name for name in ("fp16", "bf16") if config[name]["enabled"]), "fp32")


def _read(settings: EngineSettings, batch_size: int) -> dict[str, Any]:
    path = Path(str(settings.deepspeed_config))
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
        "train_batch_size": batch_size,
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


MOMENTS = ("exp_avg", "exp_avg_sq")
# The running mean of the weights lies beside Adam's moments, so ZeRO shards and gathers it alike.
MEAN = "mean"
# Step t counts in it about as t to this power, so it follows a run of any length by a fifth.
_MEAN_POWER = 3
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_LINKING = ("_hp_optimizer_states_linked", "_lazy_init_hp_params_optimizer_state")
_NEEDED_TO_SAVE = {0: (), 1: _LINKING, 2: _LINKING, 3: ("fp32_partitioned_groups_flat",)}


class Counters(Record):
    updates: int = 0
    scaler: dict[str, Any] = {}


@dataclass(frozen=True)
class EngineState:
    weights: Weights
    moments: dict[str, Weights] = field(default_factory=dict)
    counters: Counters = field(default_factory=Counters)


class Engine:
    """All ranks call each method together."""

    def __init__(
        self, module: FlatWeights, settings: EngineSettings, config: dict[str, Any]
    ) -> None:
        self.optimizer = build_optimizer(module, settings)
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self.scales_loss = precision_of(config) == "fp16"
        self.module = module
        self._stage = stage_of(config)
        self._clip_norm = settings.clip_norm
        self._updates: Tensor | int = 0
        # ZeRO and half precision skip a gradient that is not finite. With neither, DeepSpeed would
        # apply it, and its clipping would wait for the device.
        self._clips_itself = (
            not (self._stage or autocasts(config)) and precision_of(config) == "fp32"
        )
        if self._clips_itself:
            config = config | {"gradient_clipping": 0.0}
        self._engine = _initialize(module, self.optimizer, config, settings.deepspeed_config)
        require_savable(self._engine.optimizer, self._stage)
        self._has_checked_scaling = False
        self._averages, self._share_in_mean = settings.average_weights, 1.0
        if self._averages:
            self.optimizer.register_step_post_hook(self._add_to_mean)
        if self.scales_loss and getattr(self._engine.optimizer, "compute_grad_norm", False):
            # ZeRO 1 and 2 see an overflow in the norm too, with no more passes, messages or waiting.
            self._engine.optimizer.check_grad_overflow = self._engine.optimizer.cpu_offload

    def __call__(self, compute: Callable[[], Tensor]) -> Tensor:
        output: Tensor = self._engine(compute)
        return output

    def update(self, loss: Tensor, step: int, rate_factor: float) -> Tensor | bool:
        """Backward pass and optimizer step. False if that was skipped, for a non-finite gradient."""
        if self.scales_loss and not self._stage:
            self._backward_scaled(loss)
        else:
            self._engine.backward(loss, scale_wrt_gas=False)
        self.module.drop_views()
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_factor
        self._share_in_mean = (_MEAN_POWER + 1) / (_MEAN_POWER + step)
        applied: Tensor | bool
        if self._clips_itself:
            applied = clip_or_skip_next_step(self.optimizer, self._clip_norm)
            self._engine.step()
        else:
            self._engine.step()
            applied = self._engine.was_step_applied()
        self._updates = self._updates + applied
        return applied

    @torch.no_grad()
    def _add_to_mean(self, *_: object) -> None:
        """ZeRO steps the optimizer once for each partition, and only that one has a gradient."""
        for master in (each for group in self.optimizer.param_groups for each in group["params"]):
            if master.grad is not None:
                state = self.optimizer.state[master]
                if MEAN not in state:
                    state[MEAN] = master.detach().clone()
                state[MEAN].lerp_(master, self._share_in_mean)

    @property
    def loss_scale(self) -> float:
        return float(self._scaler.cur_scale) if self._scaler else 1.0

    def weights(self) -> Weights:
        """The fp32 master weights."""
        return self._gather(None) | self.module.untuned

    def checkpoint(self) -> Weights:
        """The weights to validate and keep."""
        if not (self._averages and int(self._updates)):
            return self.weights()
        self._link_moments()
        return self._gather(MEAN) | self.module.untuned

    def state(self) -> EngineState:
        return EngineState(self.weights(), self._moments(), self._counters())

    def _moments(self) -> dict[str, Weights]:
        names = [*MOMENTS] if isinstance(self.optimizer, torch.optim.Adam) else []
        names += [MEAN] if self._averages else []
        if not (names and int(self._updates)):
            return {}
        self._link_moments()
        return {name: self._gather(name) for name in names}

    def _counters(self) -> Counters:
        names = [name for name in _SCALER_FIELDS if hasattr(self._scaler, name)]
        scaler = {name: getattr(self._scaler, name) for name in names}
        return Counters(updates=int(self._updates), scaler=scaler)

    def close(self) -> None:
        self._engine.destroy()

    def _backward_scaled(self, loss: Tensor) -> None:
        """Without ZeRO, DeepSpeed divides gradients by the loss scale but never applies it."""
        if not self._has_checked_scaling:
            loss.register_hook(partial(_require_scaled_once, loss_scale=self.loss_scale))
            self._has_checked_scaling = True
        self._engine.backward(loss * self.loss_scale, scale_wrt_gas=False)

    @property
    def _scaler(self) -> Any:
        if not self.scales_loss:
            return None
        wrapper = self._engine.optimizer
        return wrapper.loss_scaler if self._stage else wrapper.loss_scale_config

    def _masters(self) -> list[Tensor]:
        """What the optimizer updates: one tensor a buffer, or ZeRO's flat partitions."""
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
        buffers = self.module.flat_buffers
        if not self._stage:
            tensors = self._unsharded(moment)
        elif moment:
            tensors = (sharded.safe_get_full_optimizer_state(b.values, moment) for b in buffers)
        else:
            tensors = (sharded.safe_get_full_fp32_param(b.values) for b in buffers)
        named: Weights = {}
        for buffer, flat in zip(buffers, tensors, strict=True):
            named |= buffer.named(flat)
        return named

    def restore(self, state: EngineState) -> None:
        counters = state.counters
        self._updates = counters.updates
        # DeepSpeed made its masters from weights that it had already rounded to half precision.
        self._scatter(state.weights, None)
        if not self._stage:
            self.optimizer.state.clear()  # DeepSpeed's empty trial step would count as an update.
        if state.moments and counters.updates:
            for master in self._masters():
                self.optimizer.state[master] = {
                    "step": torch.tensor(float(counters.updates), device=master.device),
                    **{name: torch.zeros_like(master) for name in state.moments},
                }
            self._link_moments()
            for name, values in state.moments.items():
                self._scatter(values, name)
        if self._scaler:
            vars(self._scaler).update(counters.scaler, raise_error_at_min_scale=False)

    def _scatter(self, named: Weights, moment: str | None) -> None:
        buffers = self.module.flat_buffers
        if not self._stage:
            for buffer, target in zip(buffers, self._unsharded(moment), strict=True):
                target.copy_(buffer.flattened(named))
            return
        for buffer in buffers:
            flat, parameter = buffer.flattened(named), cast(Any, buffer.values)
            if self._stage < 3:
                parameter.set_full_hp_param(flat, moment)
            else:
                self._engine.optimizer.set_local_hp_param(_own_part(flat), parameter, moment)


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
    gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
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

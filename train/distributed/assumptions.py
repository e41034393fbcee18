"""What the trainer assumes of DeepSpeed's and torch's private parts, checked as a run starts."""

from importlib.metadata import version
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from bigfair.core.errors import InputError

_LINKING = ("_hp_optimizer_states_linked", "_lazy_init_hp_params_optimizer_state")
_NEEDED_TO_SAVE = {0: (), 1: _LINKING, 2: _LINKING, 3: ("fp32_partitioned_groups_flat",)}


def require_lendable_weights() -> None:
    layer, view = nn.Linear(1, 1, device="meta"), torch.empty(1, 1)
    getattr(layer, "_parameters", {})["weight"] = view
    if layer.weight is not view:
        _refuse("torch", "does not let a module compute with a view of a flat buffer")


def require_savable(optimizer: Any, stage: int) -> None:
    """Or a run would learn this only at its first save."""
    if missing := [name for name in _NEEDED_TO_SAVE[stage] if not hasattr(optimizer, name)]:
        _refuse("deepspeed", f"has no {missing[0]}, which saving a state needs")


def require_scaled_once(gradient_of_loss: Tensor, loss_scale: float) -> None:
    """Adam would hide a loss that is scaled twice or never, and train on in worse precision."""
    if float(gradient_of_loss) != loss_scale:
        scales = f"{float(gradient_of_loss):g} and not by {loss_scale:g}"
        _refuse("deepspeed", f"multiplies an fp16 loss under ZeRO 0 by {scales}")


def _refuse(library: str, finding: str) -> NoReturn:
    raise InputError(
        f"{library} {version(library)} {finding}.\n"
        f"Install the version of {library} that bigfair's constraints.txt names."
    )

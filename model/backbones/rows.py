"""Two ways to give packed rows to a model that expects one text in each."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from bigfair.core.ragged import Ragged
from bigfair.model.packing import PackedTitles

_LENGTH_STEP = 4  # A finer step would pad less, and call the model more often.


class RunModel(Protocol):
    def __call__(self, states: Tensor | None, **inputs: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Packing:
    causal: bool
    first_position: int | None  # None if the model takes no positions


def run_packed(
    run: RunModel, titles: PackedTitles, states: Tensor | None, packing: Packing, dtype: torch.dtype
) -> Tensor:
    """The rows as they are, with a mask that keeps their titles apart."""
    visible = titles.attention_mask.tril() if packing.causal else titles.attention_mask
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
    inputs = {"input_ids": titles.token_ids, "attention_mask": mask}
    if packing.first_position is not None:
        inputs["position_ids"] = titles.positions + packing.first_position
    return run(states, **inputs)


def run_by_length(run: RunModel, titles: PackedTitles, states: Tensor | None) -> Tensor:
    """One title in each row, in groups of about equal length. It reads those from the device."""
    slots, positions = torch.stack([titles.slots, titles.positions]).flatten(1).cpu().numpy()
    real = np.flatnonzero(slots >= 0)
    if not len(real):  # Under ZeRO, a rank that has only filler must still use every weight.
        real = np.zeros(1, np.int64)
    cells = Ragged(real, np.diff(np.flatnonzero(positions[real] == 0), append=len(real)))
    groups = -(-cells.lengths // _LENGTH_STEP)
    ids, device = titles.token_ids.flatten(), titles.token_ids.device
    found, order = [], []
    for group in np.unique(groups):
        some = cells.take(np.flatnonzero(groups == group))
        places, mask = (torch.from_numpy(a).to(device) for a in some.padded(some.lengths.max()))
        below = None if states is None else states.flatten(0, 1)[places]
        found.append(run(below, input_ids=ids[places], attention_mask=mask.long())[mask])
        order.append(some.values)
    # Filler takes the first token's states, which are finite and which nothing looks at.
    sources = np.zeros(len(slots), np.int64)
    sources[np.concatenate(order)] = np.arange(len(real))
    tokens = torch.cat(found).index_select(0, torch.from_numpy(sources).to(device))
    return tokens.view(*titles.slots.shape, -1)

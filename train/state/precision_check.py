"""Comparing half precision with fp32 on a few titles.

A model may be wrong in it and show no sign: T5 clamps what overflows, and trains on.
"""

import math

import torch
from torch import Tensor

from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.model.architecture import Architecture
from bigfair.model.backbones.half import halves_in
from bigfair.model.network import Weights
from bigfair.model.stored import fixed_weights, frozen_layers, in_precision, trained_network
from bigfair.model.titles import Titles
from bigfair.store.run import FROZEN_FILE, Run
from bigfair.train.distributed.devices import DTYPES
from bigfair.train.state.runs import architecture_of

TOLERANCES = {"fp16": 0.02, "bf16": 0.1}  # bf16 has three bits fewer.
_TITLES = 16
_REMEDIES = {
    "fp16": "Use --precision bf16, or on a GPU that has none --precision fp32.",
    "bf16": "Use --precision fp32.",
}


def check_precision(
    architecture: Architecture,
    weights: Weights,
    fixed: Weights,
    titles: Titles,
    precision: str,
    device: torch.device,
) -> None:
    """Refuse a half precision that is too far off. `weights` and `fixed` are in fp32."""
    some, remedy = titles.spread(_TITLES), _REMEDIES[precision]
    model = architecture, weights, fixed
    # On the host, since a GPU may have room for the model only in half precision.
    expected = _outputs(*model, titles, some, torch.device("cpu"), torch.float32)
    try:
        found = _outputs(*model, titles, some, device, DTYPES[precision])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"this model does not run in {precision} ({error!r:.120}).\nUse --precision fp32."
        ) from error
    errors = [
        (a - b).norm() / b.norm().clamp(min=1e-30) for a, b in zip(found, expected, strict=True)
    ]
    worst = float(torch.stack(errors).max())
    if not math.isfinite(worst):
        raise InputError(f"this model's output is not finite in {precision}.\n{remedy}")
    message = (
        f"in {precision}, the encoder's output is {worst:.2%} off fp32's on {len(some)} titles"
    )
    if worst > TOLERANCES[precision]:
        raise InputError(f"{message}, and {TOLERANCES[precision]:.0%} is the limit.\n{remedy}")
    note(f"Checked: {message}.")


def is_unchecked(run: Run, precision: str) -> bool:
    """Whether `precision` is a half precision other than the one that the run has trained in."""
    return precision not in ("fp32", run.record.precision)


def check_precision_of_run(
    run: Run, weights: Weights, titles: Titles, precision: str, device: torch.device
) -> None:
    architecture = architecture_of(run)
    fixed = fixed_weights(architecture, run.location / FROZEN_FILE)
    check_precision(architecture, weights, fixed, titles, precision, device)


@torch.no_grad()
def _outputs(
    architecture: Architecture,
    weights: Weights,
    fixed: Weights,
    titles: Titles,
    news: Array,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The backbone's token states, if there is one, and the news vectors."""
    packed, places = titles.pack(news)
    packed, fixed = packed.to(device), in_precision(architecture, fixed, device, dtype)
    frozen = frozen_layers(architecture, fixed, dtype)
    encoder = trained_network(architecture, weights, fixed).news.to(device, dtype)
    states: list[Tensor] = []
    for half in halves_in(encoder):
        half.register_forward_hook(lambda _half, _inputs, output: states.append(output))
    vectors = encoder(packed, frozen(packed) if frozen else None).flatten(0, 1)[places]
    real = [each[packed.slots >= 0] for each in states if each.shape[:2] == packed.slots.shape]
    return [each.float().cpu() for each in (*real, vectors)]

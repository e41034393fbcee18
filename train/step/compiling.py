"""`--compile`: the transformer's layers and the head as one graph each, checked before use."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor

from bigfair.core.console import log_file, note
from bigfair.core.errors import BigfairError
from bigfair.model.backbones.transformer import Layer
from bigfair.train.data.batches import StepBatch, Window
from bigfair.train.step.forward import LossHead
from bigfair.train.step.learner import StepModules

_TRIALS = 3  # A CUDA graph is warmed up, then recorded, and only then replayed.
_LOSS_SCALE = 256.0  # Without it, small fp16 gradients would be mostly rounding error.
# The distance from the plain result that rounding may cause, relative to its norm.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}
_FIRST_GENERATION_WITH_TRITON = 8  # Ampere. A V100 is of generation 7.


@dataclass(frozen=True)
class CudaGraphs:
    """What may run as CUDA graphs."""

    layers: bool
    head: bool

    @classmethod
    def possible(cls, has_windows: bool, runs_again: bool, zero_stage: int) -> "CudaGraphs":
        """A graph needs its weights to stay in place, and its backward pass to come next.

        The layers run again before that if they recompute, or if some titles only go forward.
        """
        if has_windows:
            return cls(layers=False, head=True)
        weights_stay = zero_stage < 3
        return cls(layers=weights_stay and not runs_again, head=weights_stay)


def compile_step(
    modules: StepModules, trial: Window, dtype: torch.dtype, replays: CudaGraphs
) -> None:
    """In place. The trial's one batch has the shape that nearly all of the run's have."""
    note("Compiling the step, and checking it against the plain one")
    expected = _losses_and_gradients(modules, trial)
    device = expected["losses"].device
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None
    torch.compiler.reset()
    # Inductor would overwrite a saved tensor whose views are saved too, and so get the gradient
    # through popularity's weights wrong.
    torch._functorch.config.donated_buffer = False
    _compile_layers(modules, compiler_options(generation, replays.layers))
    _compile_head(modules.head, trial.batches[0], compiler_options(generation, replays.head))
    if replays.layers:
        # Keep all activations, even of a large batch: recomputing would overwrite the graphs' output.
        modules.titles.kept_tokens = sys.maxsize
    try:
        for _ in range(_TRIALS):
            _require_close(_losses_and_gradients(modules, trial), expected, _TOLERANCES[dtype])
    except torch._dynamo.exc.TorchDynamoException as error:
        print(error, file=log_file())
        raise BigfairError(
            f"--compile: torch cannot compile this model here: {str(error).splitlines()[0]}\n"
            f"{log_file().name} has the details. Repeat the command without --compile."
        ) from error


def compiler_options(gpu_generation: int | None, replays: bool) -> dict[str, Any]:
    """Arguments of torch.compile. A CPU has no generation."""
    if gpu_generation is not None and gpu_generation < _FIRST_GENERATION_WITH_TRITON:
        # These keep torch's own kernels, and save only their launches.
        return {"backend": "cudagraphs" if replays else "aot_eager"}
    options = {
        "fallback_random": True,  # Dropout then draws what it does in the plain step.
        "triton.cudagraphs": replays and gpu_generation is not None,
    }
    return {"backend": "inductor", "options": options}


def _whole_graph(function: Callable[..., Tensor], options: dict[str, Any]) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True, dynamic=False, **options)


def _compile_layers(modules: StepModules, options: dict[str, Any]) -> None:
    """All layers, and all counts of rows, share one graph."""
    if options["backend"] == "cudagraphs":  # It would replay one count of rows for another.
        options = {"backend": "aot_eager"}
    compiled = _whole_graph(Layer.forward, options)

    def forward(layer: Layer, states: Tensor, bias: Tensor) -> Tensor:
        for tensor in (states, bias):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(layer, states, bias)

    for module in modules.titles.modules():
        if isinstance(module, Layer):
            module.forward = partial(forward, module)  # type: ignore[method-assign]


def _compile_head(head: LossHead, usual: StepBatch, options: dict[str, Any]) -> None:
    plain, compiled = head.losses, _whole_graph(head.losses, options)

    def losses(vectors: Tensor, batch: StepBatch) -> Tensor:
        # A rare shape is not worth a graph. To warm one up between the layers' replayed forward
        # and their backward would also change the seed of attention's dropout.
        if (len(batch), len(vectors)) != (len(usual), len(usual.places)):
            return plain(vectors, batch)
        # The loop keeps losses until it logs them, and a graph's next replay overwrites its output.
        return compiled(vectors, batch).clone()

    head.losses = losses  # type: ignore[method-assign]


def _losses_and_gradients(modules: StepModules, trial: Window) -> dict[str, Tensor]:
    buffers = [
        (f"gradient of {buffer.name}", buffer.values)
        for weights in modules.flat_weights
        for buffer in weights.flat_buffers
    ]
    losses = modules.first_losses(trial, step=0)
    gradients = torch.autograd.grad(_LOSS_SCALE * losses.sum(), [values for _, values in buffers])
    for weights in modules.flat_weights:
        weights.drop_views()
    results = {"losses": losses.detach()}
    for number, ((name, _), gradient) in enumerate(zip(buffers, gradients, strict=True), 1):
        results[f"{name} (buffer {number})"] = gradient.clone()
    return results


def _require_close(compiled: dict[str, Tensor], plain: dict[str, Tensor], tolerance: float) -> None:
    for name, expected in plain.items():
        size = float(expected.float().norm())
        distance = float((compiled[name].float() - expected.float()).norm())
        if not distance <= tolerance * size:  # which a NaN fails too
            raise BigfairError(
                f"--compile: the compiled step differs from the plain one in the {name}, by "
                f"{distance:.3g} in a norm of {size:.3g}.\nRepeat the command without --compile."
            )

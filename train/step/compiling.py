"""`--compile`: the transformer's layers and the head as one graph each, checked before use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor

from bigfair.core.console import log_file, note
from bigfair.core.errors import BigfairError
from bigfair.model.transformer import Layer
from bigfair.train.data.batches import Batch, Window
from bigfair.train.step.forward import Head
from bigfair.train.step.modules import StepModules

_TRIALS = 3  # A CUDA graph is warmed up, then recorded, and only then replayed.
_MOST_SHAPES = 64
_LOSS_SCALE = 256.0  # or small fp16 gradients would be mostly rounding
# The distance from the plain result that rounding may cause, relative to its norm.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}
_FIRST_GENERATION_WITH_TRITON = 8  # Ampere. A V100 is of generation 7.


def compile_step(
    modules: StepModules, trial: Window, dtype: torch.dtype, replays_layers: bool
) -> None:
    """In place. `replays_layers` says that they, like the head, may run as CUDA graphs."""
    note("Compiling the step, and checking it against the plain one")
    expected = _losses_and_gradients(modules, trial)
    device = expected["losses"].device
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None
    torch.compiler.reset()
    # Inductor would overwrite a saved tensor whose views are saved too, and so get the gradient
    # through popularity's weights wrong.
    torch._functorch.config.donated_buffer = False
    _compile_layers(modules, compiler_options(generation, replays_layers))
    _compile_head(modules.head, compiler_options(generation, replays=True))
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
    options = options | {"fullgraph": True, "dynamic": False, "recompile_limit": _MOST_SHAPES}
    compiled: Callable[..., Tensor] = torch.compile(function, **options)
    return compiled


def _compile_layers(modules: StepModules, options: dict[str, Any]) -> None:
    """All layers, and all counts of rows, share one graph."""
    compiled = _whole_graph(Layer.forward, options)

    def forward(layer: Layer, states: Tensor, bias: Tensor) -> Tensor:
        for tensor in (states, bias):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(layer, states, bias)

    for module in modules.titles.modules():
        if isinstance(module, Layer):
            module.forward = partial(forward, module)  # type: ignore[method-assign]


def _compile_head(head: Head, options: dict[str, Any]) -> None:
    compiled = _whole_graph(head.losses, options)

    def losses(vectors: Tensor, batch: Batch) -> Tensor:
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
        weights.take_back()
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

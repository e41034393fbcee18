"""`--compile`: the forward and backward pass are recorded once for each usual shape of batch.

A step then costs the host three calls in place of a thousand. What lies between those stays plain:
seeding dropout, exchanging the ranks' vectors, and all that DeepSpeed does.

A GPU has CUDA graphs for that. A CPU gains nothing, but follows the same rules, so that all else
about replaying can be tried without a GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bigfair.core.console import log_file, note, warn
from bigfair.train.data.batches import Batch, Batcher, BatchShape, TensorBundle
from bigfair.train.data.samples import Samples
from bigfair.train.distributed.engine import autocasts, stage_of
from bigfair.train.distributed.flat_weights import FlatWeights
from bigfair.train.step import Step

Result = TypeVar("Result")
Replay = Callable[[], None]

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TRIAL_STEP = 0
_TRIAL_SCALE = 256.0  # Without it, small fp16 gradients would be mostly rounding error.
# Relative to a result's norm. The kernels are the same, but a GPU adds up in no fixed order.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def _record(function: Callable[[], Result], pool: Any) -> tuple[Replay, Result]:
    """Each replay writes into the tensors of the result. Only then do they hold values."""
    if pool is None:
        with _Operators() as operators:
            return operators.replay, function()
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.stream(torch.cuda.current_stream()),  # A failed capture does not restore it.
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
    ):
        # A read then fails in torch. If it failed in CUDA, the process could not go on plainly.
        torch.cuda.set_sync_debug_mode("error")
        try:
            return graph.replay, function()
        finally:
            torch.cuda.set_sync_debug_mode("default")


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls: list[tuple[Any, ...]] = []

    def __torch_dispatch__(
        self, operator: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        # Indexing has that tag for the sake of boolean masks.
        by_position = operator is torch.ops.aten.index.Tensor and not any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if _READS_VALUES.intersection(operator.tags) and not by_position:
            raise RuntimeError(f"{operator} reads a tensor's values")
        results = operator(*arguments, **(keywords or {}))
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            # Aliases keep each tensor's shape as it is now.
            call = tree_map_only(Tensor, Tensor.detach, (arguments, keywords or {}, results))
            self._calls.append((operator, *call))
        return results

    @torch.no_grad()
    def replay(self) -> None:
        for operator, arguments, keywords, results in self._calls:
            fresh = operator(*arguments, **keywords)
            for target, values in zip(tree_leaves(results), tree_leaves(fresh), strict=True):
                if isinstance(target, Tensor):
                    target.copy_(values)


class RecordedStep:
    """For the batches of one shape."""

    def __init__(
        self,
        step: Step,
        weights: FlatWeights,
        like: TensorBundle[Batch],
        gradients: list[Tensor],
        pool: Any,
    ) -> None:
        """The backward pass fills `gradients`, which has a tensor for each buffer of weights."""
        self._step, self._weights, self._gradients = step, weights, gradients
        # It is recorded on zeros, so that anything which a graph takes for fixed fails the check.
        self._input = torch.zeros_like(like.buffer, device=step.ranks.device)
        batch = like.views_of(self._input)
        with weights.apart_from_deepspeed() as leaves:

            def encode() -> Tensor:
                weights.attach_views()
                return step.encode(batch)

            def go_back() -> None:
                found = torch.autograd.grad(losses, leaves, self._scale, materialize_grads=True)
                torch._foreach_copy_(gradients, found)

            self._encode, share = _record(encode, pool)
            self._vectors = share.new_zeros((step.ranks.count * len(share), *share.shape[1:]))
            self._score, losses = _record(lambda: step.losses(share, self._vectors, batch), pool)
            self._scale = torch.zeros_like(losses)
            self._go_back, _ = _record(go_back, pool)
        self._share, self._losses = share.detach(), losses.detach()

    def __call__(self, bundle: TensorBundle[Batch], number: int) -> Tensor:
        """The losses. To autograd, and so to DeepSpeed, they are one operation on the weights."""
        losses: Tensor = _Replayed.apply(self, bundle, number, *self._weights.parameters())  # type: ignore[no-untyped-call]
        return losses

    def forward(self, bundle: TensorBundle[Batch], number: int) -> Tensor:
        self._input.copy_(bundle.buffer, non_blocking=True)
        self._step.seed_dropout(number, self._step.ranks.rank)
        self._encode()
        self._vectors.copy_(self._step.ranks.concatenated(self._share))
        self._step.seed_dropout(number)
        self._score()
        return self._losses.clone()  # The loop keeps losses until it logs them.

    def backward(self, scale: Tensor) -> list[Tensor]:
        self._scale.copy_(scale)
        self._go_back()
        return self._gradients


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, recorded: RecordedStep, bundle: TensorBundle[Batch], number: int, *_: Tensor
    ) -> Tensor:
        context.recorded = recorded
        return recorded.forward(bundle, number)

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *context.recorded.backward(scale)


def batches_to_record(
    batcher: Batcher,
    surveyed: list[Samples],
    kept_tokens: int,
    config: dict[str, Any],
    device: torch.device,
) -> list[TensorBundle[Batch]]:
    """A batch of each shape that the survey saw, the largest first, or none and a note of why."""
    usual = {batch.shape: batch for batch in map(batcher.batch, surveyed) if batch.shape}
    tokens = batcher.shapes.row_counts[-1] * batcher.titles.row_tokens
    # CUDA graphs share one step's memory, and a rare shape needs as much again. A CPU keeps all
    # that each shape computes, which is some four times its activations.
    copies = 2 if device.type == "cuda" else 4 * len(usual)
    if stage_of(config) == 3:
        note("The step is not replayed, since ZeRO 3 moves the weights.")
    elif autocasts(config):
        note("The step is not replayed, since DeepSpeed's torch_autocast is on.")
    elif not usual:
        note("The step is not replayed, since its titles do not fit in cache_gb.")
    elif copies * tokens > kept_tokens:
        note(f"The step is not replayed, since activation_gb does not hold it {copies} times.")
    else:
        return [TensorBundle.of(usual[shape], device) for shape in sorted(usual, reverse=True)]
    return []


def record_steps(
    step: Step, weights: FlatWeights, trials: Sequence[TensorBundle[Batch]]
) -> dict[BatchShape | None, RecordedStep]:
    """One for the shape of each trial, or none at all if one fails on any rank.

    The largest should come first, so that the others fit into its scratch memory.
    """
    ranks = step.ranks
    # All graphs share this scratch memory, so only one step's may be under way at a time.
    pool = torch.cuda.graph_pool_handle() if ranks.device.type == "cuda" else None
    gradients = [torch.zeros_like(each) for each in weights.parameters()]
    recorded = {}
    for trial in trials:
        expected = _plain_results(step, weights, trial)  # It also starts CUDA's libraries.
        fault = None
        try:
            recorded[trial.content.shape] = RecordedStep(step, weights, trial, gradients, pool)
        except Exception as error:  # A plugin or a library may raise anything.
            print(error, file=log_file())
            fault = "it cannot be recorded: " + str(error).partition("\n")[0].rstrip(".")
        if not any(faults := ranks.gather(fault)):
            faults = ranks.gather(_difference(recorded[trial.content.shape], trial, expected))
        if fault := next(filter(None, faults), None):
            warn(f"the step is not replayed, since {fault}. Training goes on with the plain step.")
            return {}
    note(f"Replaying the step in {len(recorded)} shapes, each checked against the plain step")
    return recorded


def _plain_results(
    step: Step, weights: FlatWeights, trial: TensorBundle[Batch]
) -> dict[str, Tensor]:
    with weights.apart_from_deepspeed() as leaves:
        weights.attach_views()
        losses = step(trial.to(step.ranks.device), _TRIAL_STEP)
        found = torch.autograd.grad(_TRIAL_SCALE * losses.sum(), leaves, materialize_grads=True)
    names = [f"gradient of {buffer.name}" for buffer in weights.flat_buffers]
    return {"loss": losses.detach(), **dict(zip(names, found, strict=True))}


def _difference(
    recorded: RecordedStep, trial: TensorBundle[Batch], expected: dict[str, Tensor]
) -> str | None:
    losses = recorded.forward(trial, _TRIAL_STEP)
    gradients = recorded.backward(torch.full_like(losses, _TRIAL_SCALE))
    for (name, plain), replayed in zip(expected.items(), (losses, *gradients), strict=True):
        size = float(plain.float().norm())
        distance = float((replayed.float() - plain.float()).norm())
        if not distance <= _TOLERANCES[gradients[0].dtype] * size:  # which a NaN fails too
            return f"its {name} differs from the plain one, by {distance:.3g} in {size:.3g}"
    return None

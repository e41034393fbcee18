"""Estimates of a step's memory and time, made before any step is taken."""

import time

import torch

from bigfair.model.architecture import Architecture
from bigfair.model.linear import linear
from bigfair.model.packing import ROW_TOKENS
from bigfair.train.step.forward import MemoryPlan

ACTIVATION_GB = 10.0
# A CPU is fastest when a micro-batch fits its caches, and a GPU when it gets few, large kernels.
_MICRO_BATCH_TOKENS = {"cpu": 2_048, "cuda": 16_384}


def plan_memory(
    architecture: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    activation_gb: float = ACTIVATION_GB,
    micro_batch_tokens: int | None = None,
) -> MemoryPlan:
    # What autograd keeps for a token: values, and a byte for each that dropout sees.
    if shape := architecture.backbone:
        layers, scores = architecture.trainable_layers, ROW_TOKENS * shape.heads
        values = layers * (8 * shape.size + shape.inner_size + 2 * scores) + 8 * shape.size + 500
        masks = layers * (2 * shape.size + scores) + 2 * shape.size
        usual = _MICRO_BATCH_TOKENS[device.type]
    else:
        values, masks = 6 * (architecture.embedding_size + architecture.hidden_size) + 2_000, 0
        usual = 65_536  # Each micro-batch makes a gradient for every word there is.
    bytes_per_token = values * dtype.itemsize + masks
    return MemoryPlan(
        micro_batch_tokens=micro_batch_tokens or usual,
        kept_tokens=int(activation_gb * 2**30 / bytes_per_token),
    )


def matmul_flops(size: int = 1024, tries: int = 5) -> float:
    """This CPU's best rate on a matrix product, in operations a second."""
    square, seconds = torch.ones(size, size), []
    for _ in range(tries):
        started = time.perf_counter()
        linear(square, square)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def step_operations(architecture: Architecture, tokens: int) -> int:
    """Two operations for each weight and token going forward, and four going back."""
    shape = architecture.backbone
    assert shape
    weights = 4 * shape.size**2 + 2 * shape.size * shape.inner_size
    return 6 * tokens * weights * architecture.trainable_layers

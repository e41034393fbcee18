"""What a run will take: the tokens that a step encodes at a time and keeps, and a CPU's time."""

import timeit
from dataclasses import dataclass

import torch

from bigfair.core.console import duration, note, warn
from bigfair.core.process import usable_memory
from bigfair.core.tokenizer import TOKENS_WITH_ABSTRACT
from bigfair.model.attention import POOLING_UNITS
from bigfair.model.backbones.stock import StockShape
from bigfair.model.kernels import linear
from bigfair.model.network import Architecture
from bigfair.model.titles import ROW_TOKENS
from bigfair.train.distributed.ranks import local_ranks
from bigfair.train.settings import MemorySettings

# A CPU is fastest when a micro-batch fits its caches, and a GPU when it gets few, large kernels.
_MICRO_BATCH_TOKENS = {"cpu": 2_048, "cuda": 16_384}
_WORD_MODELS_MICRO_BATCH_TOKENS = 65_536  # Each makes a gradient for every word there is.
_FEWEST_MICRO_BATCH_TOKENS = 512
_SHARE_OF_A_HOST = 0.25  # The allocator keeps freed memory, so real use is nearly twice this.
_USUAL_GB_ON_A_HOST = 10
_SHARE_OF_A_GPU = 0.7  # The rest is for the head, the backward pass and CUDA itself.
_GB = 2**30
_SLOW_STEP_SECONDS, _SLOW_RUN_SECONDS = 5, 1_800


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    kept_tokens: int  # whose activations stay until the backward pass; the rest are recomputed
    activation_gb: float = 0.0  # which holds those


def plan_memory(
    architecture: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    settings: MemorySettings,
    taken_gb: float = 0.0,
) -> MemoryPlan:
    """`taken_gb` is what the weights, the optimizer and the cache need."""
    asked = settings.activation_gb
    if device.type == "cpu":
        most = _SHARE_OF_A_HOST * usable_memory() / local_ranks() / _GB
        activation_gb = min(_USUAL_GB_ON_A_HOST if asked is None else asked, most)
    else:
        left = max(0.0, torch.cuda.get_device_properties(device).total_memory / _GB - taken_gb)
        activation_gb = _SHARE_OF_A_GPU * left if asked is None else asked
    kept_tokens = int(activation_gb * _GB / bytes_per_token(architecture, dtype))
    usual = _MICRO_BATCH_TOKENS[device.type]
    if not architecture.backbone:
        usual = _WORD_MODELS_MICRO_BATCH_TOKENS
    elif isinstance(architecture.backbone, StockShape):
        # One micro-batch is always kept, and a large model's usual one would fill the device.
        usual = min(usual, max(kept_tokens, _FEWEST_MICRO_BATCH_TOKENS))
    return MemoryPlan(settings.micro_batch_tokens or usual, kept_tokens, activation_gb)


def gigabytes_needed(
    fixed: int, tuned: int, cache_gb: float, dtype: torch.dtype
) -> dict[str, float]:
    """What one rank needs besides activations, without ZeRO. `fixed` and `tuned` count parameters."""
    weight_and_gradient = 2 * dtype.itemsize
    in_fp32 = 5 * 4  # a master weight, its gradient, its running mean and Adam's two moments
    return {
        "fixed weights": fixed * dtype.itemsize / _GB,
        "tuned weights and their optimizer": tuned * (weight_and_gradient + in_fp32) / _GB,
        "the cache": cache_gb,
    }


def bytes_per_token(architecture: Architecture, dtype: torch.dtype) -> int:
    """What the news encoder keeps for the backward pass: values, and a byte for each mask."""
    row = TOKENS_WITH_ABSTRACT if architecture.reads_abstracts else ROW_TOKENS
    pooling = 2 * POOLING_UNITS + row
    if not (shape := architecture.backbone):
        # An upper bound: words with their neighbours, and NRMS's attention with what follows it.
        sizes = architecture.embedding_size + architecture.hidden_size
        scores = 2 * row * architecture.attention_heads
        return (6 * sizes + scores + pooling) * dtype.itemsize + sizes
    state, scores = shape.size, row * shape.heads
    # Queries, keys and values, the inputs of three linear maps, and scores around their dropout.
    layer = 6 * state + 2 * scores
    if isinstance(shape, StockShape):  # within 5% for GPT-2, and high for the other usual families
        layer += 2 * 3 * state  # Each norm keeps its input in fp32, and its result before the gain.
        layer += 5 * shape.inner_size  # A gated unit keeps four, and GPT-2's written-out GELU five.
        layer += 7 * architecture.lora_rank
    else:
        layer += 2 * state + 2 * shape.inner_size  # the norms' inputs, and around the activation
    embeddings, top_attention = 2 * state, 5 * state + row
    outer = (embeddings + top_attention + state + pooling) * dtype.itemsize + 2 * state
    return architecture.trainable_layers * (layer * dtype.itemsize + 2 * state + scores) + outer


def note_memory(needs: dict[str, float], device: torch.device) -> None:
    room = torch.cuda.get_device_properties(device).total_memory / _GB
    terms = ", ".join(f"{need:.1f} for {what}" for what, need in needs.items() if need)
    note(f"Planning for at most {sum(needs.values()):.1f} of the GPU's {room:.0f} GB: {terms}")


def warn_if_slow(architecture: Architecture, tokens_per_step: float, steps: int) -> None:
    """Tell a user with no GPU how long the run will take. `tokens_per_step` are one rank's."""
    shape = architecture.backbone
    if not shape or not architecture.trainable_layers:
        return
    weights_of_a_layer = 4 * shape.size**2 + 2 * shape.size * shape.inner_size
    # Two operations for each weight and token going forward, and four going back.
    operations = 6 * tokens_per_step * weights_of_a_layer * architecture.trainable_layers
    square = torch.ones(1_024, 1_024)
    best_product = min(timeit.repeat(lambda: linear(square, square), number=1))
    seconds = best_product * operations / (2 * len(square) ** 3)
    if seconds > _SLOW_STEP_SECONDS or seconds * steps > _SLOW_RUN_SECONDS:
        warn(
            f"with no GPU this will take at least {duration(seconds * steps)} "
            f"({duration(seconds)} a step), plus validation. --preset laptop takes minutes."
        )

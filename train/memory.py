"""How many tokens a step encodes at a time, and for how many it keeps the activations."""

from dataclasses import dataclass

import torch

from bigfair.core.process import usable_memory
from bigfair.core.tokenizer import TOKENS_WITH_ABSTRACT
from bigfair.model.attention import POOLING_UNITS
from bigfair.model.backbones.stock import StockShape
from bigfair.model.backbones.transformer import TransformerShape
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


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    kept_tokens: int  # whose activations stay until the backward pass; the rest are recomputed
    activation_gb: float = 0.0  # which holds those


def _activation_gb(device: torch.device, taken_gb: float, asked: float | None) -> float:
    """`taken_gb` is what the weights, the optimizer and the cache need."""
    if device.type == "cpu":
        most = _SHARE_OF_A_HOST * usable_memory() / local_ranks() / _GB
        return min(_USUAL_GB_ON_A_HOST if asked is None else asked, most)
    left = max(0.0, torch.cuda.get_device_properties(device).total_memory / _GB - taken_gb)
    return _SHARE_OF_A_GPU * left if asked is None else asked


def plan_memory(
    architecture: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    settings: MemorySettings,
    taken_gb: float = 0.0,
) -> MemoryPlan:
    activation_gb = _activation_gb(device, taken_gb, settings.activation_gb)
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
    """What the news encoder keeps for the backward pass."""
    row = TOKENS_WITH_ABSTRACT if architecture.reads_abstracts else ROW_TOKENS
    if not (shape := architecture.backbone):
        values, masks = _kept_by_a_word_model(architecture, row)
        return values * dtype.itemsize + masks
    if isinstance(shape, StockShape):
        layer, layer_masks = _kept_by_a_stock_layer(shape, architecture.lora_rank, row)
    else:
        layer, layer_masks = _kept_by_our_layer(shape, row)
    embeddings = 2 * shape.size
    top_attention = 5 * shape.size + row  # its input, queries, keys, values and output
    pooling = shape.size + 2 * POOLING_UNITS + row
    outer_masks = 2 * shape.size  # after the embeddings, and before the pooling
    outer = (embeddings + top_attention + pooling) * dtype.itemsize + outer_masks
    return architecture.trainable_layers * (layer * dtype.itemsize + layer_masks) + outer


def _kept_by_our_layer(shape: TransformerShape, row: int) -> tuple[int, int]:
    """For one token: the values that autograd keeps, and the bytes of dropout's masks."""
    state = shape.size
    query_key_value = 3 * state
    scores = row * shape.heads
    inputs_of_linear_maps = 3 * state
    inputs_of_norms = 2 * state
    inner = 2 * shape.inner_size  # before and after the activation
    scores_before_and_after_dropout = 2 * scores
    layer = query_key_value + inputs_of_linear_maps + inputs_of_norms + inner
    return layer + scores_before_and_after_dropout, 2 * state + scores


def _kept_by_a_stock_layer(shape: StockShape, lora_rank: int, row: int) -> tuple[int, int]:
    """Within 5% for GPT-2, and on the high side for the other usual families."""
    state = shape.size
    norms = 2 * 3 * state  # Each keeps its input in fp32, and its result before the gain.
    query_key_value = 3 * state
    inputs_of_linear_maps = 3 * state
    inner = 5 * shape.inner_size  # A gated unit keeps four, and GPT-2's written-out GELU five.
    scores = row * shape.heads
    adapters = 7 * lora_rank
    layer = norms + query_key_value + inputs_of_linear_maps + inner + 2 * scores + adapters
    return layer, 2 * state + scores


def _kept_by_a_word_model(architecture: Architecture, row: int) -> tuple[int, int]:
    """An upper bound for NAML, LSTUR and NRMS."""
    words_with_neighbours = 6 * architecture.embedding_size
    contexts = 6 * architecture.hidden_size  # NRMS's queries, keys and values, and what follows
    scores = 2 * row * architecture.attention_heads
    pooling = 2 * POOLING_UNITS + row
    masks = architecture.embedding_size + architecture.hidden_size
    return words_with_neighbours + contexts + scores + pooling, masks

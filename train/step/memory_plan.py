"""How many tokens a step encodes at a time, and for how many it keeps the activations."""

from dataclasses import dataclass

import torch

from bigfair.model.architecture import Architecture
from bigfair.model.attention import POOLING_UNITS
from bigfair.model.packing import ROW_TOKENS
from bigfair.model.transformer import TransformerShape
from bigfair.train.step.settings import MemorySettings

# A CPU is fastest when a micro-batch fits its caches, and a GPU when it gets few, large kernels.
_MICRO_BATCH_TOKENS = {"cpu": 2_048, "cuda": 16_384}
_WORD_MODELS_MICRO_BATCH_TOKENS = 65_536  # Each makes a gradient for every word there is.


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    kept_tokens: int  # whose activations stay until the backward pass; the rest are recomputed


def plan_memory(
    architecture: Architecture, device: torch.device, dtype: torch.dtype, settings: MemorySettings
) -> MemoryPlan:
    if architecture.backbone:
        values, masks = _kept_by_a_backbone(architecture.backbone, architecture.trainable_layers)
        usual = _MICRO_BATCH_TOKENS[device.type]
    else:
        values, masks = _kept_by_a_word_model(architecture)
        usual = _WORD_MODELS_MICRO_BATCH_TOKENS
    bytes_per_token = values * dtype.itemsize + masks
    return MemoryPlan(
        micro_batch_tokens=settings.micro_batch_tokens or usual,
        kept_tokens=int(settings.activation_gb * 2**30 / bytes_per_token),
    )


def _kept_by_a_backbone(shape: TransformerShape, layers: int) -> tuple[int, int]:
    """For one token: the values that autograd keeps, and the bytes of dropout's masks."""
    state = shape.size
    query_key_value = 3 * state
    scores = ROW_TOKENS * shape.heads
    inputs_of_linear_maps = 3 * state  # The fourth map's is computed again, from `inner`.
    inputs_of_norms = 2 * state
    inner = shape.inner_size
    scores_before_and_after_dropout = 2 * scores
    layer = query_key_value + inputs_of_linear_maps + inputs_of_norms + inner
    layer += scores_before_and_after_dropout
    layer_masks = 2 * state + scores

    embeddings = 2 * state
    top_attention = state + query_key_value + state + ROW_TOKENS
    pooling = state + 2 * POOLING_UNITS + ROW_TOKENS
    outer_masks = 2 * state  # after the embeddings, and before the pooling
    return layers * layer + embeddings + top_attention + pooling, layers * layer_masks + outer_masks


def _kept_by_a_word_model(architecture: Architecture) -> tuple[int, int]:
    """A bound that holds for all three."""
    words_with_neighbours = 6 * architecture.embedding_size
    contexts = 6 * architecture.hidden_size  # NRMS's queries, keys and values, and what follows
    scores = 2 * ROW_TOKENS * architecture.attention_heads
    pooling = 2 * POOLING_UNITS + ROW_TOKENS
    masks = architecture.embedding_size + architecture.hidden_size
    return words_with_neighbours + contexts + scores + pooling, masks

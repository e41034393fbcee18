"""The families of encoders that our own `Transformer` runs: where each keeps its weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bigfair.model.backbones.transformer import ACTIVATIONS, TransformerShape

_LAYER_PARTS = ("attention_output", "attention_norm", "inner", "output", "output_norm")


@dataclass(frozen=True)
class _Family:
    """Where a family of models keeps the parts of a layer."""

    layer: str = "encoder.layer"
    query_key_value: tuple[str, ...] = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
    )
    parts: tuple[str, ...] = (
        "attention.output.dense",
        "attention.output.LayerNorm",
        "intermediate.dense",
        "output.dense",
        "output.LayerNorm",
    )
    positions_follow_padding_id: bool = False


_BERT = _Family()
_ROBERTA = _Family(positions_follow_padding_id=True)
_FAMILIES = {
    "bert": _BERT,
    "electra": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": _Family(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        ("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    ),
    "mpnet": replace(
        _ROBERTA,
        query_key_value=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        parts=("attention.attn.o", "attention.LayerNorm", *_BERT.parts[2:]),
    ),
}


def as_our_transformer(original: Any) -> tuple[TransformerShape, dict[str, Tensor]]:
    """Of one of transformers' models. KeyError if it is not laid out like BERT."""
    family = _FAMILIES[original.config.model_type]
    weights = _renamed(original.state_dict(), family, original.config)
    return _shape(original, weights), weights


def _renamed(theirs: dict[str, Tensor], family: _Family, config: Any) -> dict[str, Tensor]:
    first_position = config.pad_token_id + 1 if family.positions_follow_padding_id else 0
    words = theirs["embeddings.word_embeddings.weight"]
    segments = theirs.get("embeddings.token_type_embeddings.weight", torch.zeros_like(words[:1]))
    ours = {
        "embeddings.words.weight": words,
        "embeddings.positions.weight": theirs["embeddings.position_embeddings.weight"][
            first_position:
        ],
        "embeddings.segment": segments[0],
    }
    if (bias := theirs.get("encoder.relative_attention_bias.weight")) is not None:
        ours["distance_bias.table"] = bias
    for kind in ("weight", "bias"):
        ours[f"embeddings.norm.{kind}"] = theirs[f"embeddings.LayerNorm.{kind}"]
        for number in range(config.num_hidden_layers):
            source, target = f"{family.layer}.{number}", f"layers.{number}"
            fused = torch.cat(
                [theirs[f"{source}.{part}.{kind}"] for part in family.query_key_value]
            )
            ours[f"{target}.attention.query_key_value.{kind}"] = fused
            for our_part, part in zip(_LAYER_PARTS, family.parts, strict=True):
                ours[f"{target}.{our_part}.{kind}"] = theirs[f"{source}.{part}.{kind}"]
    return ours


def _shape(original: Any, weights: dict[str, Tensor]) -> TransformerShape:
    config = original.config
    return TransformerShape(
        vocabulary=len(weights["embeddings.words.weight"]),
        positions=len(weights["embeddings.positions.weight"]),
        size=config.hidden_size,
        heads=config.num_attention_heads,
        inner_size=len(weights["layers.0.inner.weight"]),
        layers=config.num_hidden_layers,
        activation=ACTIVATIONS[getattr(config, "hidden_act", None) or config.activation],
        epsilon=original.embeddings.LayerNorm.eps,
        distance_buckets=len(weights.get("distance_bias.table", ())),
    )

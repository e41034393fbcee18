"""The families of encoders that our own `Transformer` runs: where each keeps its weights."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from bigfair.core.errors import InputError
from bigfair.model.backbones.files import weight_files
from bigfair.model.backbones.transformer import ACTIVATIONS, Transformer, TransformerShape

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


# Their name for each of our weights.
_NAMES = {
    "embeddings.words.": "embeddings.word_embeddings.",
    "embeddings.positions.": "embeddings.position_embeddings.",
    "embeddings.segment": "embeddings.token_type_embeddings.weight",
    "embeddings.norm.": "embeddings.LayerNorm.",
    "distance_bias.table": "encoder.rel_pos_bias.weight",
    "layers.": "encoder.layer.",
    ".query_key_value.": ".self.qkv_linear.",
    ".output.": ".output.dense.",
    ".inner.": ".intermediate.dense.",
    ".attention_output.": ".attention.output.dense.",
    ".attention_norm.": ".attention.output.LayerNorm.",
    ".output_norm.": ".output.LayerNorm.",
}
_NOT_THE_ENCODERS = re.compile(r"cls\.|pooler\.|embeddings\.position_ids")


def load_unilm(name: str, config: dict[str, Any]) -> tuple[TransformerShape, dict[str, Tensor]]:
    theirs = _read(name)
    try:
        shape = _unilm_shape(config)
    except (KeyError, ValueError) as error:
        raise InputError(f"{name}: its config.json is not UniLM's ({error!r:.80}).") from error
    with torch.device("meta"):
        wanted = Transformer(shape, range(shape.layers), True, 0.0).state_dict()
    ours = {}
    for key, expected in wanted.items():
        try:
            ours[key] = _take(key, theirs)
        except KeyError as error:
            raise InputError(
                f"{name} lacks the weight bert.{error.args[0]}. Copy it again."
            ) from None
        if ours[key].shape != expected.shape:
            raise InputError(f"{name}: its config.json does not fit its weights (our {key}).")
    if unused := sorted(key for key in theirs if not _NOT_THE_ENCODERS.match(key)):
        raise InputError(
            f"{name} has {len(unused)} weights that UniLMv2 does not use, such as {unused[0]}.\n"
            "It may be another model, or its config.json another's."
        )
    return shape, ours


def _read(name: str) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for file in weight_files(name):
        try:
            weights |= load_file(file)
        except SafetensorError as error:
            raise InputError(f"{file} is damaged ({error}). Copy it again.") from error
    return {key.removeprefix("bert."): value.float() for key, value in weights.items()}


def _unilm_shape(config: dict[str, Any]) -> TransformerShape:
    return TransformerShape(
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        size=config["hidden_size"],
        heads=config["num_attention_heads"],
        inner_size=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        activation=ACTIVATIONS[config.get("hidden_act", "gelu")],
        epsilon=config.get("layer_norm_eps", 1e-12),
        distance_buckets=config["rel_pos_bins"],
        max_distance=config["max_rel_pos"],
    )


def _take(ours: str, theirs: dict[str, Tensor]) -> Tensor:
    """Remove from `theirs` what makes one weight of ours."""
    key = ours
    for our_part, their_part in _NAMES.items():
        key = key.replace(our_part, their_part)
    if key.endswith("qkv_linear.bias"):
        query, value = (theirs.pop(key.replace("qkv_linear.", f"{n}_")).flatten() for n in "qv")
        return torch.cat([query, torch.zeros_like(query), value])  # Keys have no bias.
    weight = theirs.pop(key)
    if ours == "embeddings.segment":
        return weight[0]
    return weight.T.contiguous() if ours == "distance_bias.table" else weight

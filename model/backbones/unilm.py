"""UniLMv2's published layout: BERT with fused attention weights and a relative position bias."""

import re
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from bigfair.core.errors import InputError
from bigfair.model.backbones.files import weight_files
from bigfair.model.backbones.transformer import ACTIVATIONS, Transformer, TransformerShape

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
        shape = _shape(config)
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


def _shape(config: dict[str, Any]) -> TransformerShape:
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

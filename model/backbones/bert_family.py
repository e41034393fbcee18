"""The families of encoders that our own `Transformer` runs: where each keeps its weights."""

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
_POSITIONS, _DISTANCES = "embeddings.positions.weight", "distance_bias.table"
_NOT_THE_ENCODERS = ("cls.", "pooler.", "embeddings.position_ids")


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
_UNILM = _Family(query_key_value=("attention.self.qkv_linear",))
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
    config, theirs = original.config, original.state_dict()
    family, words = _FAMILIES[config.model_type], theirs["embeddings.word_embeddings.weight"]
    theirs.setdefault("embeddings.token_type_embeddings.weight", torch.zeros_like(words[:1]))
    ours = _take_weights(theirs, family, config.num_hidden_layers)
    if family.positions_follow_padding_id:
        ours[_POSITIONS] = ours[_POSITIONS][config.pad_token_id + 1 :]
    if (bias := theirs.get("encoder.relative_attention_bias.weight")) is not None:
        ours[_DISTANCES] = bias
    shape = TransformerShape(
        vocabulary=len(words),
        positions=len(ours[_POSITIONS]),
        size=config.hidden_size,
        heads=config.num_attention_heads,
        inner_size=len(ours["layers.0.inner.weight"]),
        layers=config.num_hidden_layers,
        activation=ACTIVATIONS[getattr(config, "hidden_act", None) or config.activation],
        epsilon=original.embeddings.LayerNorm.eps,
        distance_buckets=len(ours.get(_DISTANCES, ())),
    )
    return shape, ours


def _take_weights(theirs: dict[str, Tensor], family: _Family, layers: int) -> dict[str, Tensor]:
    """Remove the embeddings and the layers from `theirs`, and return them under our names."""
    ours = {
        "embeddings.words.weight": theirs.pop("embeddings.word_embeddings.weight"),
        _POSITIONS: theirs.pop("embeddings.position_embeddings.weight"),
        "embeddings.segment": theirs.pop("embeddings.token_type_embeddings.weight")[0],
    }
    for kind in ("weight", "bias"):
        ours[f"embeddings.norm.{kind}"] = theirs.pop(f"embeddings.LayerNorm.{kind}")
        for number in range(layers):
            source, target = f"{family.layer}.{number}", f"layers.{number}"
            three = [theirs.pop(f"{source}.{part}.{kind}") for part in family.query_key_value]
            ours[f"{target}.attention.query_key_value.{kind}"] = torch.cat(three)
            for our_part, part in zip(_LAYER_PARTS, family.parts, strict=True):
                ours[f"{target}.{our_part}.{kind}"] = theirs.pop(f"{source}.{part}.{kind}")
    return ours


def load_unilm(name: str, config: dict[str, Any]) -> tuple[TransformerShape, dict[str, Tensor]]:
    """UniLMv2, which transformers lacks: BERT with fused attention and a relative position bias."""
    theirs: dict[str, Tensor] = {}
    for file in weight_files(name):
        try:
            theirs |= {key.removeprefix("bert."): w.float() for key, w in load_file(file).items()}
        except SafetensorError as error:
            raise InputError(f"{file} is damaged ({error}). Copy it again.") from error
    try:
        shape = TransformerShape(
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
    except (KeyError, ValueError) as error:
        raise InputError(f"{name}: its config.json is not UniLM's ({error!r:.80}).") from error
    try:
        for own in (f"encoder.layer.{number}.attention.self" for number in range(shape.layers)):
            query, value = (theirs.pop(f"{own}.{each}_bias").flatten() for each in "qv")
            key = torch.zeros_like(query)  # Keys have no bias.
            theirs[f"{own}.qkv_linear.bias"] = torch.cat([query, key, value])
        ours = _take_weights(theirs, _UNILM, shape.layers)
        if shape.distance_buckets:
            ours[_DISTANCES] = theirs.pop("encoder.rel_pos_bias.weight").T.contiguous()
    except KeyError as error:
        raise InputError(f"{name} lacks the weight bert.{error.args[0]}. Copy it again.") from None
    with torch.device("meta"):
        wanted = Transformer(shape, range(shape.layers), True, 0.0).state_dict()
    if misfits := [key for key, each in wanted.items() if ours[key].shape != each.shape]:
        raise InputError(f"{name}: its config.json does not fit its weights (our {misfits[0]}).")
    if unused := sorted(key for key in theirs if not key.startswith(_NOT_THE_ENCODERS)):
        raise InputError(
            f"{name} has {len(unused)} weights that UniLMv2 does not use, such as {unused[0]}.\n"
            "It may be another model, or its config.json another's."
        )
    return shape, ours

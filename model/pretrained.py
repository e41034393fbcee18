"""Loading a Hugging Face encoder into our `Transformer`, and proving that the two agree."""

import json
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from bigfair.core.errors import InputError
from bigfair.core.pretrained import pretrained_file
from bigfair.core.ragged import Ragged
from bigfair.core.tokenizer import TITLE_TOKENS
from bigfair.model.packing import pack
from bigfair.model.transformer import ACTIVATIONS, Transformer, TransformerShape
from bigfair.model.unilm import load_unilm

Part = TypeVar("Part", bound=torch.nn.Module)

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


@dataclass(frozen=True)
class Backbone:
    shape: TransformerShape
    weights: dict[str, Tensor]

    def fill(self, transformer: Part) -> Part:
        transformer.load_state_dict({name: self.weights[name] for name in transformer.state_dict()})
        return transformer

    def whole(self) -> Transformer:
        return self.fill(Transformer(self.shape, range(self.shape.layers), True, 0.0)).eval()


def load_backbone(name: str) -> Backbone:
    """A model by name or folder. One that would not run exactly is refused."""
    config = _read_config(name)
    if "rel_pos_bins" in config:
        return Backbone(*load_unilm(name, config))
    original = _load_original(name, config.get("model_type"))
    family = _FAMILIES[original.config.model_type]
    try:
        weights = _renamed(original.state_dict(), family, original.config)
        backbone = Backbone(_shape(original, weights), weights)
        agrees = _agree(original, backbone.whole(), backbone.shape)
    except (KeyError, IndexError, RuntimeError) as error:
        raise _unsupported(name, f"is not laid out like BERT ({error!r:.80})") from error
    if not agrees:
        raise _unsupported(name, "gives other token states when its titles are packed")
    return backbone


def _unsupported(name: str, cause: str) -> InputError:
    return InputError(
        f"{name} {cause}.\nChoose an encoder of type {', '.join(_FAMILIES)} or UniLMv2."
    )


def _read_config(name: str) -> dict[str, Any]:
    if (file := pretrained_file(name, "config.json")) is None:
        raise InputError(f"{name} has no config.json. Give a Hugging Face model's name or folder.")
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}). Copy it again.") from error


def _load_original(name: str, model_type: object) -> Any:
    from transformers import AutoModel

    try:
        if model_type not in _FAMILIES:
            raise _unsupported(name, f"is of type {model_type}, which cannot be packed exactly")
        weights_file = pretrained_file(name, "model.safetensors")
        if weights_file is None:
            raise InputError(
                f"{name} has no model.safetensors, and pickled weights can run code when loaded.\n"
                "If you trust it: AutoModel.from_pretrained(NAME).save_pretrained(FOLDER)."
            )
        model, report = AutoModel.from_pretrained(
            weights_file.parent, use_safetensors=True, dtype=torch.float32, output_loading_info=True
        )
    except InputError:
        raise
    except Exception as error:  # transformers and safetensors raise many unrelated types.
        raise InputError(
            f"{name} cannot be loaded ({error}). Copy or download it again."
        ) from error
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}. Copy it again."
        )
    if unused := sorted(key for key in report["unexpected_keys"] if ".layer." in f".{key}"):
        raise InputError(
            f"{name} has weights that its config.json has no use for, such as {unused[0]}."
        )
    return model.eval()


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


@torch.no_grad()
def _agree(original: Any, ours: Transformer, shape: TransformerShape) -> bool:
    """Compare packed titles with the same titles run one by one through transformers."""
    lengths = np.array([TITLE_TOKENS, 14, 9, 5])
    ids = np.random.default_rng(0).integers(5, shape.vocabulary, lengths.sum())
    titles = Ragged(ids, lengths)
    packed, places = pack(titles, np.arange(len(titles)))
    states = ours(packed)
    for title, place in enumerate(places.tolist()):
        row, slot = divmod(place, packed.news.shape[1])
        expected = original(torch.from_numpy(ids[titles.rows == title])[None]).last_hidden_state[0]
        if not torch.allclose(states[row, packed.slots[row] == slot], expected, 1e-3, 1e-3):
            return False
    return True

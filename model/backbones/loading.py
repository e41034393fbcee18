"""Loading a backbone, and finding the fastest way to run it that gives transformers' own states."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged, ranges
from bigfair.core.tokenizer import TITLE_TOKENS
from bigfair.model.backbones import Half
from bigfair.model.backbones.bert_family import as_our_transformer, load_unilm
from bigfair.model.backbones.files import load_original, read_config
from bigfair.model.backbones.stock import Cut, Packing, StockShape
from bigfair.model.backbones.transformer import TransformerShape
from bigfair.model.titles import pack

_TOLERANCE = 1e-4  # of the largest state
_FIRST_PLAIN_TOKEN = 5


@dataclass(frozen=True)
class Backbone:
    shape: TransformerShape | StockShape
    weights: dict[str, Tensor]

    def fill(self, half: Half) -> Half:
        half.share(self.weights)
        fixed = half.fixed()
        for name, parameter in half.pretrained().items():
            if name not in fixed:
                parameter.data.copy_(self.weights[name].view_as(parameter))
        return half

    def whole(self) -> Half:
        whole = self.shape.lower(tuned_layers=0)
        assert whole
        return self.fill(whole).eval()


def load_backbone(
    name: str, tuned_layers: int | None = None, lora: bool = False, longest: int = TITLE_TOKENS
) -> Backbone:
    """By name or folder, for texts of up to `longest` tokens. It is checked against transformers."""
    config = read_config(name)
    if "rel_pos_bins" in config:
        if lora:
            raise InputError(f"{name} is a UniLM, which peft cannot adapt. Leave out --lora-rank.")
        unilm, weights = load_unilm(name, config)
        if unilm.positions < longest:
            raise InputError(f"{name} cannot read a text of {longest} tokens. Choose another.")
        return Backbone(unilm, weights)
    original = load_original(name, config)
    agrees = _comparison_with(original, name, longest)
    if not lora:
        with suppress(KeyError):
            if agrees(ours := Backbone(*as_our_transformer(original)), 0):
                return ours
    weights = {key: each.detach() for key, each in original.named_parameters()}
    after_padding = (getattr(original.config, "pad_token_id", None) or 0) + 1  # as in RoBERTa
    packings = [Packing(causal, at) for at in (0, after_padding, None) for causal in (True, False)]
    plain = _stock_shape(original)
    for packing in (*packings, None):
        if agrees(whole := Backbone(replace(plain, packing=packing), weights), 0):
            break
    else:
        raise InputError(
            f"{name} gives other token states in a padded batch than for each text alone.\n"
            "Choose another backbone."
        )
    if not tuned_layers or tuned_layers >= plain.layers:
        return whole
    cuts = (Backbone(replace(plain, packing=packing, cut=cut), weights) for cut in get_args(Cut))
    return next((each for each in cuts if agrees(each, tuned_layers)), whole)


def _stock_shape(original: Any) -> StockShape:
    config = original.config
    count = getattr(config, "num_hidden_layers", None)
    lists = [
        path
        for path, module in original.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count
    ]
    layers = original.get_submodule(lists[0]) if lists else [original]
    tables = {each.weight for each in original.modules() if isinstance(each, nn.Embedding)}
    matrices = [w for w in layers[-1].parameters() if w.dim() > 1 and w not in tables]
    return StockShape(
        config=json.loads(config.to_json_string(use_diff=False)) | {"_name_or_path": ""},
        vocabulary=len(original.get_input_embeddings().weight),
        size=config.hidden_size,
        heads=getattr(config, "num_attention_heads", 0),
        inner_size=max(max(each.shape) for each in matrices),
        layers=len(layers),
        layer_list=lists[0] if lists else None,
    )


@torch.no_grad()
def _comparison_with(original: Any, name: str, longest: int) -> Callable[[Backbone, int], bool]:
    """Whether some texts, packed and through both halves, get the states that each gets alone."""
    lengths = np.array([longest, 14, 9, 6, 5])
    try:
        vocabulary = len(original.get_input_embeddings().weight)
        ids = np.random.default_rng(0).integers(_FIRST_PLAIN_TOKEN, vocabulary, lengths.sum())
        texts = torch.from_numpy(ids).split(lengths.tolist())
        expected = torch.cat([original(input_ids=text[None])[0][0] for text in texts])
    except Exception as error:  # Each family fails in its own way.
        raise InputError(
            f"{name} cannot read a text of {longest} tokens ({error!r:.120}).\n"
            "Choose another backbone."
        ) from error

    @torch.no_grad()
    def agrees(backbone: Backbone, tuned_layers: int) -> bool:
        packed, places = pack(Ragged(ids, lengths), np.arange(len(lengths)))
        shape, states = backbone.shape, None
        try:
            for half in filter(None, [shape.lower(tuned_layers), shape.upper(tuned_layers, 0, 0)]):
                states = backbone.fill(half).eval()(packed, states)
        except Exception:  # A model may refuse a way to run it with any error.
            return False
        if states is None or states.shape != (*packed.slots.shape, expected.shape[1]):
            return False
        found = states.flatten(0, 1)[ranges(packed.first_cells(places), lengths)]
        return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())

    return agrees

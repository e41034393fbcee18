"""Loading a backbone, and finding the fastest way to run it that gives transformers' own states."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor, nn

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged
from bigfair.core.tokenizer import TITLE_TOKENS
from bigfair.model.backbones import Half
from bigfair.model.backbones.bert_family import as_our_transformer, load_unilm
from bigfair.model.backbones.files import load_original, read_config
from bigfair.model.backbones.stock import Cut, Packing, StockShape
from bigfair.model.backbones.transformer import TransformerShape
from bigfair.model.titles import pack

Shape = TransformerShape | StockShape
Filled = TypeVar("Filled", bound=Half)

_TOLERANCE = 1e-4  # of the largest state
_FIRST_PLAIN_TOKEN = 5


@dataclass(frozen=True)
class Backbone:
    shape: Shape
    weights: dict[str, Tensor]

    def fill(self, half: Filled) -> Filled:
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
    probe = _Probe.of(name, original, longest)
    if not lora:
        with suppress(KeyError):
            if probe.agrees(ours := Backbone(*as_our_transformer(original))):
                return ours
    weights = {key: each.detach() for key, each in original.named_parameters()}

    def first_that_agrees(shapes: Iterator[StockShape], tuned: int = 0) -> StockShape | None:
        return next((s for s in shapes if probe.agrees(Backbone(s, weights), tuned)), None)

    plain = _stock_shape(original)
    shape = first_that_agrees(replace(plain, packing=each) for each in _packings(original.config))
    if not shape:
        raise InputError(
            f"{name} gives other token states in a padded batch than for each text alone.\n"
            "Choose another backbone."
        )
    if tuned_layers and tuned_layers < shape.layers:
        cuts = (replace(shape, cut=cut) for cut in get_args(Cut))
        shape = first_that_agrees(cuts, tuned_layers) or shape
    return Backbone(shape, weights)


def _packings(config: Any) -> Iterator[Packing | None]:
    after_padding = (getattr(config, "pad_token_id", None) or 0) + 1  # as in RoBERTa
    for first_position in (0, after_padding, None):
        for causal in (True, False):
            yield Packing(causal, first_position)
    yield None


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


@dataclass(frozen=True)
class _Probe:
    """Some texts, and their states when transformers runs each alone."""

    texts: Ragged
    expected: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, name: str, original: Any, longest: int) -> "_Probe":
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
        return cls(Ragged(ids, lengths), expected)

    @torch.no_grad()
    def agrees(self, backbone: Backbone, tuned_layers: int = 0) -> bool:
        """Whether the texts, packed and through both halves, get the expected states."""
        packed, places = pack(self.texts, np.arange(len(self.texts)))
        shape, states = backbone.shape, None
        try:
            for half in filter(None, [shape.lower(tuned_layers), shape.upper(tuned_layers, 0, 0)]):
                states = backbone.fill(half).eval()(packed, states)
        except Exception:  # A model may refuse a way to run it with any error.
            return False
        assert states is not None
        rows, slots = np.divmod(places.numpy(), packed.news.shape[1])
        own = [states[r, packed.slots[r] == slot] for r, slot in zip(rows, slots, strict=True)]
        if (found := torch.cat(own)).shape != self.expected.shape:
            return False
        return bool((found - self.expected).abs().max() <= _TOLERANCE * self.expected.abs().max())

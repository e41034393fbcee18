"""Any other text model, run by transformers' own modules.

Each half is the whole model with the other half's layers taken out. The lower one stops after
its last layer, and the upper one gives its first layer the lower one's output as its input.
"""

import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from bigfair.model.backbones.files import asked_for_in_fp32, text_encoder_of, transformers_config
from bigfair.model.backbones.half import Half
from bigfair.model.backbones.lora import add_adapters, is_adapter, name_without_adapters
from bigfair.model.backbones.rows import Packing, run_by_length, run_packed
from bigfair.model.backbones.standardizer import Standardizer
from bigfair.model.packing import PackedTitles

# T5's first layer makes the position bias for all the others, so it runs in both halves.
Cut = Literal["clean", "keeps first layer"]

_DROPOUT_RATE = re.compile("dropout|pdrop")
_from_below = threading.local()  # An exported model may serve many threads.


@dataclass(frozen=True, kw_only=True)
class StockShape:
    """`loading.py` finds the last three, by trying them against the whole model."""

    config: dict[str, Any]
    vocabulary: int
    size: int
    heads: int
    inner_size: int
    layers: int
    layer_list: str | None = None  # the path of the model's ModuleList of layers
    packing: Packing | None = None
    cut: Cut | None = None  # None if the model must run whole, or need not be cut

    def kept_in_fp32(self, names: Iterable[str], dtype: torch.dtype) -> set[str]:
        """Those of these weights that the model asks for in fp32, as T5 does for `wo` in fp16."""
        asked = asked_for_in_fp32(self.config, dtype)
        return {
            name
            for name in names
            if any(f".{part}." in f".{name_without_adapters(name)}." for part in asked)
        }

    def lower(self, tuned_layers: int) -> Half | None:
        if not tuned_layers:
            return StockHalf(self, range(self.layers), dropout=0.0).keep_fixed()
        if not self.cut:
            return None
        half = StockHalf(self, range(self.layers - tuned_layers), dropout=0.0)
        half.layer(-1).register_forward_hook(_stop_here)
        return half.keep_fixed()

    def upper(self, tuned_layers: int, lora_rank: int, dropout: float) -> Half:
        if not tuned_layers:
            return Standardizer(self.size)
        tuned = range(self.layers - tuned_layers, self.layers)
        held = {None: range(self.layers), "clean": tuned, "keeps first layer": [0, *tuned]}
        half = StockHalf(self, held[self.cut], dropout)
        if self.cut:
            half.layer(-tuned_layers).register_forward_pre_hook(_start_here, with_kwargs=True)
        half.tune_top(tuned_layers, lora_rank)
        half.standardizer = Standardizer(self.size)
        return half


class StockHalf(Half):
    def __init__(self, shape: StockShape, layers: Sequence[int], dropout: float) -> None:
        config = transformers_config(_with_dropout(shape.config, dropout))
        from transformers import AutoModel
        from transformers.initialization import no_init_weights

        super().__init__(shape.size, (shape, layers, version("transformers")))
        self.shape = shape
        with no_init_weights():  # Memory that is never written to costs nothing.
            whole = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        self.model = text_encoder_of(whole)
        self.standardizer: Standardizer | None = None
        self._tuned_layers = 0
        if len(layers) < shape.layers:
            self._keep_only(layers)
        self.register_state_dict_post_hook(_leave_out_fixed)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_ask_for_no_fixed)  # type: ignore[no-untyped-call]

    @property
    def _layers(self) -> dict[str, nn.Module]:
        """By their numbers in the whole model. One whose layers we cannot find counts as one."""
        if self.shape.layer_list is None:
            return {"0": self.model}
        layers: dict[str, nn.Module] = self.model.get_submodule(self.shape.layer_list)._modules
        return layers

    def layer(self, place: int) -> nn.Module:
        return list(self._layers.values())[place]

    def _keep_only(self, layers: Sequence[int]) -> None:
        for number in set(range(self.shape.layers)).difference(layers):
            del self._layers[str(number)]
        if kinds := getattr(self.model.config, "layer_types", None):  # which go by place
            self.model.config.layer_types = [kinds[number] for number in layers]

    def tune_top(self, layers: int, lora_rank: int) -> None:
        """The embeddings and the last norm are tuned only if all else is."""
        self._tuned_layers = layers
        self.requires_grad_(layers == self.shape.layers and not lora_rank)
        if lora_rank:
            add_adapters(self.model, self.tuned_layers(), lora_rank)
        else:
            for layer in self.tuned_layers():
                layer.requires_grad_(True)
        self.fixed_names = [n for n, each in self.named_parameters() if not each.requires_grad]

    def input_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """A map in fp32 that adds to the states makes them fp32. T5's would not fit in fp16."""
        adding = [
            f"{name}.weight"
            for name, each in self.named_modules()
            if isinstance(each, nn.Linear) and each.out_features == self.size
        ]
        return torch.float32 if self.shape.kept_in_fp32(adding, dtype) else dtype

    def tuned_layers(self) -> list[nn.Module]:
        return [self.layer(place) for place in range(-self._tuned_layers, 0)]

    def pretrained(self) -> dict[str, nn.Parameter]:
        named = self.model.named_parameters()
        return {name_without_adapters(name): each for name, each in named if not is_adapter(name)}

    def forward(self, titles: PackedTitles, states: Tensor | None = None) -> Tensor:
        if packing := self.shape.packing:
            # A tuned weight may have no values until its layer is called.
            like = self.standardizer.scale if self.standardizer else next(self.parameters())
            tokens = run_packed(self._run, titles, states, packing, like.dtype)
        else:
            tokens = run_by_length(self._run, titles, states)
        return self.standardizer(titles, tokens) if self.standardizer else tokens

    def _run(self, states: Tensor | None, **inputs: Tensor) -> Tensor:
        _from_below.states = states
        try:
            last: Tensor = self.model(**inputs)[0]
        except _Stopped as stopped:
            last = stopped.states
        finally:
            del _from_below.states
        return last

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """All follows the device, but what the model asks for in fp32 keeps its precision.

        So do buffers, since rotary angles need all of theirs. The exception is a table of
        positions, as XGLM's, which is added to the states and so must be of their type.
        """
        target, weights = fn(torch.zeros(0)), dict(self.named_parameters())
        kept = {name: weights[name].data for name in self.shape.kept_in_fp32(weights, target.dtype)}
        buffers = {n: each for n, each in self.named_buffers() if each.shape[1:] != (self.size,)}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, values in kept.items():
            weight = self.get_parameter(name)
            weight.data = values.to(weight.device)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, buffer.to(self.get_buffer(name).device))
        return self


class _Stopped(Exception):
    def __init__(self, states: Tensor) -> None:
        self.states = states


def _stop_here(_layer: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
    raise _Stopped(output if isinstance(output, Tensor) else output[0])


def _start_here(
    _layer: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if inputs:
        return (_from_below.states, *inputs[1:]), keywords
    return inputs, keywords | {"hidden_states": _from_below.states}


def _leave_out_fixed(half: StockHalf, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name in half.fixed_names:
        del weights[prefix + name]


def _ask_for_no_fixed(half: StockHalf, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    weights.update({prefix + name: half.get_parameter(name) for name in half.fixed_names})


def _with_dropout(config: Mapping[str, Any], rate: float) -> dict[str, Any]:
    """The run's rate wherever the model has dropout. No whole layer is ever dropped."""
    rates = {name: rate for name, own in config.items() if _DROPOUT_RATE.search(name) and own}
    return {**config, **rates, **{name: 0.0 for name in config if "layerdrop" in name}}

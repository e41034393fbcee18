"""Any other text model, run by transformers' own modules.

Each half is the whole model with the other half's layers taken out. The lower one stops after
its last layer, and the upper one gives its first layer the lower one's output as its input.
"""

import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from bigfair.core.ragged import Ragged
from bigfair.model.backbones import Half
from bigfair.model.backbones.files import text_encoder_of, transformers_config
from bigfair.model.titles import PackedTitles

# T5's first layer makes the position bias for all the others, so it runs in both halves.
Cut = Literal["clean", "keeps first layer"]

_DROPOUT_RATE = re.compile("dropout|pdrop")
_lower_half = threading.local()  # An exported model may serve many threads.
_ALPHA_OVER_RANK = 2
_TOKEN_NORM = 6.0  # about that of MiniLM's states
_LENGTH_STEP = 4  # A finer step would pad less, and call the model more often.


@dataclass(frozen=True)
class Packing:
    """How a model that expects one text in each row can be given several."""

    causal: bool
    first_position: int | None  # None if the model takes no positions


@dataclass(frozen=True, kw_only=True)
class StockShape:
    """`loading.py` finds `packing` and `cut`, by comparing each choice with the whole model."""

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
        if dtype == torch.float32:
            return set()
        from transformers import MODEL_MAPPING

        model = MODEL_MAPPING[type(transformers_config(self.config))]
        always = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        for_range = model._keep_in_fp32_modules if dtype == torch.float16 else None
        asked = [f".{part}." for part in (*always, *(for_range or ()))]
        return {name for name in names if any(part in f".{_unadapted(name)}." for part in asked)}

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
        # The run's rate wherever the model has dropout. No whole layer is ever dropped.
        rates = {n: dropout for n, own in shape.config.items() if _DROPOUT_RATE.search(n) and own}
        rates |= {name: 0.0 for name in shape.config if "layerdrop" in name}
        config = transformers_config(shape.config | rates)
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
            for number in set(range(shape.layers)).difference(layers):
                del self._layers[str(number)]
            # transformers looks up a layer's type by its position.
            if kinds := getattr(self.model.config, "layer_types", None):
                self.model.config.layer_types = [kinds[number] for number in layers]
        self.register_state_dict_post_hook(_leave_out_fixed)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_fill_in_fixed)  # type: ignore[no-untyped-call]

    @property
    def _layers(self) -> dict[str, nn.Module]:
        """By their numbers in the whole model. One whose layers we cannot find counts as one."""
        if self.shape.layer_list is None:
            return {"0": self.model}
        layers: dict[str, nn.Module] = self.model.get_submodule(self.shape.layer_list)._modules
        return layers

    def layer(self, place: int) -> nn.Module:
        return list(self._layers.values())[place]

    def tune_top(self, layers: int, lora_rank: int) -> None:
        """The embeddings and the last norm are tuned only if all else is."""
        self._tuned_layers = layers
        self.requires_grad_(layers == self.shape.layers and not lora_rank)
        if lora_rank:
            _add_adapters(self.model, self.tuned_layers(), lora_rank)
        else:
            for layer in self.tuned_layers():
                layer.requires_grad_(True)
        self.fixed_names = [n for n, each in self.named_parameters() if not each.requires_grad]

    def input_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """If a linear map in fp32 adds to the states, they are fp32 too. T5's overflow fp16."""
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
        return {_unadapted(name): each for name, each in named if ".lora_" not in name}

    def forward(self, titles: PackedTitles, states: Tensor | None = None) -> Tensor:
        if packing := self.shape.packing:
            # A tuned weight may have no values until its layer is called.
            like = self.standardizer.scale if self.standardizer else next(self.parameters())
            # The packed rows go in as they are, with a mask that keeps their titles apart.
            visible = titles.attention_mask.tril() if packing.causal else titles.attention_mask
            lowest = torch.finfo(like.dtype).min
            mask = torch.zeros_like(visible, dtype=like.dtype).masked_fill_(~visible, lowest)
            inputs = {"input_ids": titles.token_ids, "attention_mask": mask}
            if packing.first_position is not None:
                inputs["position_ids"] = titles.positions + packing.first_position
            tokens = self._run(states, **inputs)
        else:
            tokens = _run_by_length(self._run, titles, states)
        return self.standardizer(titles, tokens) if self.standardizer else tokens

    def _run(self, states: Tensor | None, **inputs: Tensor) -> Tensor:
        _lower_half.states = states
        try:
            last: Tensor = self.model(**inputs)[0]
        except _Stopped as stopped:
            last = stopped.states
        finally:
            del _lower_half.states
        return last

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` moves everything, but weights that the model asks for in fp32 keep that type.

        So do buffers, since rotary angles need the precision. The exception is a table of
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
        return (_lower_half.states, *inputs[1:]), keywords
    return inputs, keywords | {"hidden_states": _lower_half.states}


def _leave_out_fixed(half: StockHalf, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name in half.fixed_names:
        del weights[prefix + name]


def _fill_in_fixed(half: StockHalf, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    weights.update({prefix + name: half.get_parameter(name) for name in half.fixed_names})


class Standardizer(Half):
    """Shifts and scales the token states by fixed figures, which a new run measures on its titles.

    A few of GPT-2's dimensions are hundreds of times as large as the rest, and alike for all
    texts. They would decide every score. If the whole backbone is frozen, this is its upper half.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size, size)
        self.center = nn.Parameter(torch.zeros(size), requires_grad=False)
        self.scale = nn.Parameter(torch.ones(size), requires_grad=False)

    def fit(self, tokens: Tensor) -> None:
        """To the states of some real tokens, as [tokens, size]."""
        spread, mean = torch.std_mean(tokens, 0, correction=0)
        spread = spread.clamp(min=max(0.1 * float(spread.median()), 1e-3))
        self.center.copy_(mean)
        self.scale.copy_(_TOKEN_NORM / len(mean) ** 0.5 / spread)

    def forward(self, titles: PackedTitles, states: Tensor | None = None) -> Tensor:
        assert states is not None
        return (states - self.center) * self.scale

    def pretrained(self) -> dict[str, nn.Parameter]:
        return {}


def _run_by_length(
    run: Callable[..., Tensor], titles: PackedTitles, states: Tensor | None
) -> Tensor:
    """One title in each row, in groups of about equal length. This waits for the device."""
    slots, positions = torch.stack([titles.slots, titles.positions]).flatten(1).cpu().numpy()
    real = np.flatnonzero(slots >= 0)
    if not len(real):  # Under ZeRO, a rank that has only filler must still use every weight.
        real = np.zeros(1, np.int64)
    cells = Ragged(real, np.diff(np.flatnonzero(positions[real] == 0), append=len(real)))
    groups = -(-cells.lengths // _LENGTH_STEP)
    ids, device = titles.token_ids.flatten(), titles.token_ids.device
    found, order = [], []
    for group in np.unique(groups):
        some = cells.take(np.flatnonzero(groups == group))
        places, mask = (torch.from_numpy(a).to(device) for a in some.padded(some.lengths.max()))
        below = None if states is None else states.flatten(0, 1)[places]
        found.append(run(below, input_ids=ids[places], attention_mask=mask.long())[mask])
        order.append(some.values)
    # Filler takes the first token's states, which are finite and which nothing looks at.
    sources = np.zeros(len(slots), np.int64)
    sources[np.concatenate(order)] = np.arange(len(real))
    tokens = torch.cat(found).index_select(0, torch.from_numpy(sources).to(device))
    return tokens.view(*titles.slots.shape, -1)


def _add_adapters(model: nn.Module, layers: Iterable[nn.Module], rank: int) -> None:
    """LoRA (Hu et al., 2022), in place, on each linear map of these layers. It starts as no change."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear map, which is transposed

    maps = {m for layer in layers for m in layer.modules() if isinstance(m, nn.Linear | Conv1D)}
    names = [name for name, module in model.named_modules() if module in maps]
    config = LoraConfig(
        r=rank,
        lora_alpha=_ALPHA_OVER_RANK * rank,
        target_modules="|".join(map(re.escape, names)),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in maps),
    )
    inject_adapter_in_model(config, model)


def merge_adapters(model: nn.Module) -> None:
    """Add what each adapter has learned to the weights that it adapts."""
    from peft.tuners.lora import LoraLayer

    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.merge()


def _unadapted(weight_name: str) -> str:
    return weight_name.replace(".base_layer.", ".")

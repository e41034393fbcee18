"""A BERT-style encoder over packed titles, which can be cut between any two layers.

Owning these few lines lets frozen layers be cached, and keeps the names of stored weights
independent of the transformers library. `bert_family.py` fills it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.model.attention import SelfAttention
from bigfair.model.backbones import Half
from bigfair.model.titles import PackedTitles

Activation = Literal["gelu", "gelu_tanh", "relu"]

# By their names in a Hugging Face configuration.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@dataclass(frozen=True, kw_only=True)
class TransformerShape:
    vocabulary: int
    positions: int
    size: int
    heads: int
    inner_size: int
    layers: int
    activation: Activation
    epsilon: float
    distance_buckets: int = 0  # of a relative position bias, as in UniLMv2 and MPNet
    max_distance: int = 128

    def lower(self, tuned_layers: int) -> Half | None:
        cut = self.layers - tuned_layers
        return Transformer(self, range(cut), embeds=True, dropout=0.0).keep_fixed() if cut else None

    def upper(self, tuned_layers: int, lora_rank: int, dropout: float) -> Half:
        assert not lora_rank, "adapters go on transformers' own modules"
        cut = self.layers - tuned_layers
        return Transformer(self, range(cut, self.layers), embeds=not cut, dropout=dropout)


class Embeddings(nn.Module):
    def __init__(self, shape: TransformerShape, dropout: float) -> None:
        super().__init__()
        self.words = nn.Embedding(shape.vocabulary, shape.size)
        self.positions = nn.Embedding(shape.positions, shape.size)
        self.segment = nn.Parameter(torch.zeros(shape.size))  # Every title is the first segment.
        self.norm = nn.LayerNorm(shape.size, shape.epsilon)
        self.dropout = nn.Dropout(dropout)

    def forward(self, titles: PackedTitles) -> Tensor:
        summed = self.words(titles.token_ids) + self.segment + self.positions(titles.positions)
        states: Tensor = self.dropout(self.norm(summed))
        return states


class Layer(nn.Module):
    def __init__(self, shape: TransformerShape, dropout: float) -> None:
        super().__init__()
        self.attention = SelfAttention(shape.size, shape.size, shape.heads, dropout)
        self.attention_output = nn.Linear(shape.size, shape.size)
        self.attention_norm = nn.LayerNorm(shape.size, shape.epsilon)
        self.inner = nn.Linear(shape.size, shape.inner_size)
        self.activation = _FUNCTIONS[shape.activation]
        self.output = nn.Linear(shape.inner_size, shape.size)
        self.output_norm = nn.LayerNorm(shape.size, shape.epsilon)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        """`states` is [rows · tokens, size], which spares each linear map four reshapes a step."""
        attended = self.attention_output(self.attention(states, bias))
        states = self.attention_norm(states + self.dropout(attended))
        transformed = self.output(self.activation(self.inner(states)))
        output: Tensor = self.output_norm(states + self.dropout(transformed))
        return output


class DistanceBias(nn.Module):
    """One learned bias for each head and bucket of token distances, shared by all layers."""

    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(shape.distance_buckets, shape.heads))
        self.shape = shape

    def forward(self, titles: PackedTitles) -> Tensor:
        """[heads, tokens, tokens]"""
        places = torch.arange(titles.slots.shape[1], device=titles.slots.device)
        # Inside a title, distances in the row are distances in the title.
        bias = F.embedding(self._buckets(places[None, :] - places[:, None]), self.table)
        return bias.permute(2, 0, 1).contiguous()  # or a GPU would not use its fused attention

    def _buckets(self, offset: Tensor) -> Tensor:
        """T5's buckets: half for each direction, exact when near and logarithmic when far."""
        half = self.shape.distance_buckets // 2
        exact, distance = half // 2, offset.abs()
        growth = torch.log(distance.clamp(min=1) / exact) / math.log(
            self.shape.max_distance / exact
        )
        far = (exact + (growth * (half - exact)).long()).clamp(max=half - 1)
        return (offset > 0) * half + torch.where(distance < exact, distance, far)


class Transformer(Half):
    """The layers with the given numbers. It starts from token ids if it holds the embeddings."""

    def __init__(
        self, shape: TransformerShape, layers: range, embeds: bool, dropout: float
    ) -> None:
        super().__init__(shape.size, (shape, layers))
        self.embeddings = Embeddings(shape, dropout) if embeds else None
        self.layers = nn.ModuleDict({str(number): Layer(shape, dropout) for number in layers})
        self.distance_bias = DistanceBias(shape) if shape.distance_buckets and layers else None

    def tuned_layers(self) -> list[nn.Module]:
        return list(self.layers.values())

    def forward(self, titles: PackedTitles, states: Tensor | None = None) -> Tensor:
        if self.embeddings:
            states = self.embeddings(titles)
        assert states is not None
        if not self.layers:
            return states
        # As a bias on the scores, which attention would otherwise make anew in every layer.
        within_title = self.distance_bias(titles) if self.distance_bias else states.new_zeros(())
        bias = torch.where(titles.attention_mask, within_title, -math.inf)
        tokens = states.flatten(0, 1)
        for layer in self.layers.values():
            tokens = layer(tokens, bias)
        return tokens.view_as(states)

"""A trained model again, from what a run or an exported folder keeps of it."""

from collections.abc import Mapping
from typing import Any, Protocol

from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load

from bigfair.core.errors import unreadable
from bigfair.model.architecture import Architecture
from bigfair.model.network import Network, Weights
from bigfair.model.registry import build_network
from bigfair.model.transformer import Transformer


class File(Protocol):
    def read(self) -> bytes: ...


def read_weights(file: File) -> Weights:
    try:
        return load(file.read())
    except (FileNotFoundError, SafetensorError) as error:
        raise unreadable(file, error) from error


def stored_architecture(fields: Mapping[str, Any]) -> Architecture:
    return TypeAdapter(Architecture).validate_python(fields)


def trained_network(architecture: Architecture, weights: Weights) -> Network:
    network = build_network(architecture, dropout=0.0)
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)


def frozen_layers(architecture: Architecture, file: File) -> Transformer | None:
    if frozen := architecture.frozen():
        frozen.load_state_dict(read_weights(file))
    return frozen

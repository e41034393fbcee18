"""Rebuilding a trained model from what a run or an exported folder keeps of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from bigfair.core.errors import InputError, unreadable
from bigfair.model.backbones import Half, halves_in
from bigfair.model.backbones.stock import StockShape
from bigfair.model.network import Architecture, Network, Weights
from bigfair.model.registry import build_network


class File(Protocol):
    def read(self) -> bytes: ...


def read_weights(file: File) -> Weights:
    try:
        return load(file.read())
    except (FileNotFoundError, SafetensorError) as error:
        raise unreadable(file, error) from error


def parameters_in(weights: Weights) -> int:
    return sum(tensor.numel() for tensor in weights.values())


def stored_architecture(fields: Mapping[str, Any]) -> Architecture:
    return TypeAdapter(Architecture).validate_python(fields)


def fixed_weights(
    architecture: Architecture,
    file: File,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Weights:
    """The weights that training never changes. Networks share them without a copy."""
    if not architecture.has_fixed_weights:
        return {}
    return in_precision(architecture, read_weights(file), device, dtype)


def in_precision(
    architecture: Architecture, fixed: Weights, device: torch.device | str, dtype: torch.dtype
) -> Weights:
    """Move and cast the weights. Those that the backbone asks for in fp32 stay in fp32."""
    shape = architecture.backbone
    kept = shape.kept_in_fp32(fixed, dtype) if isinstance(shape, StockShape) else set()
    return {n: each.to(device, torch.float32 if n in kept else dtype) for n, each in fixed.items()}


def fixed_weights_as_stored(weights: Weights) -> bytes:
    """Many models are published in half precision, and then need no more room than that."""

    def narrowest(tensor: Tensor) -> Tensor:
        halves = (tensor.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        return next((half for half in halves if torch.equal(half.float(), tensor)), tensor)

    return save({name: narrowest(each.detach()) for name, each in weights.items()})


def network_with(
    architecture: Architecture, weights: Weights, fixed: Weights, dropout: float
) -> Network:
    network = build_network(architecture, dropout)
    with _refusing_mismatched_weights():
        for half in halves_in(network):
            half.share(fixed)
        network.load_state_dict(weights)
    return network


def trained_network(architecture: Architecture, weights: Weights, fixed: Weights) -> Network:
    return network_with(architecture, weights, fixed, dropout=0.0).eval().requires_grad_(False)


def frozen_layers(
    architecture: Architecture, fixed: Weights, dtype: torch.dtype = torch.float32
) -> Half | None:
    """On the device of `fixed`, which was read for this `dtype`."""
    if frozen := architecture.frozen():
        with _refusing_mismatched_weights():
            frozen.share(fixed)
        frozen.to(next(iter(fixed.values())).device, dtype)
    return frozen


@contextmanager
def _refusing_mismatched_weights() -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"the stored weights do not fit the model ({error!r:.200}).\nUse the plugin, and the "
            "version of transformers, that it was trained with. run.json lists the versions."
        ) from error

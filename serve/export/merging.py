"""A model that was tuned by LoRA is exported as a plain one, which needs no peft and no adapters."""

from collections.abc import Mapping
from dataclasses import replace

from safetensors.torch import save

from bigfair.core.errors import InputError
from bigfair.model.architecture import Architecture
from bigfair.model.backbones.lora import merge_adapters
from bigfair.model.backbones.stock import StockHalf
from bigfair.model.stored import (
    fixed_weights,
    fixed_weights_as_stored,
    read_weights,
    trained_network,
)
from bigfair.store.location import Location
from bigfair.store.model import WEIGHTS_FILE
from bigfair.store.run import FROZEN_FILE


def merged_architecture(architecture: Architecture) -> Architecture:
    if not architecture.lora_rank:
        return architecture
    return replace(architecture, trainable_layers=0, lora_rank=0)


def merged_files(architecture: Architecture, of_run: Mapping[str, Location]) -> dict[str, bytes]:
    """The two files of weights. The whole backbone is then in the frozen one."""
    fixed = fixed_weights(architecture, of_run[FROZEN_FILE])
    network = trained_network(architecture, read_weights(of_run[WEIGHTS_FILE]), fixed)
    adapted = [each for each in network.named_modules() if isinstance(each[1], StockHalf)]
    if len(adapted) != 1:
        raise InputError(
            f"{architecture.model} adapts its backbone in several ways, which cannot be merged."
        )
    [(path, half)] = adapted
    merge_adapters(half)
    network.set_submodule(path, half.standardizer)
    return {
        WEIGHTS_FILE: save(network.state_dict()),
        FROZEN_FILE: fixed_weights_as_stored(fixed | half.pretrained()),
    }

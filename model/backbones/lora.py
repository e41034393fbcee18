"""Low-rank adapters (Hu et al., 2022), through peft."""

import re
from collections.abc import Iterable

from torch import nn

_ALPHA_OVER_RANK = 2


def add_adapters(model: nn.Module, layers: Iterable[nn.Module], rank: int) -> None:
    """In place, on every linear map of these layers. They start as no change."""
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
    """Add what each has learned to the weights that it adapts."""
    from peft.tuners.lora import LoraLayer

    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.merge()


def is_adapter(weight_name: str) -> bool:
    return ".lora_" in weight_name


def name_without_adapters(weight_name: str) -> str:
    return weight_name.replace(".base_layer.", ".")

"""A Hugging Face model's files, read as data: no pickle is opened, and none of its code is run."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from bigfair.core.errors import InputError
from bigfair.core.tokenizer import pretrained_file

# With these a configuration names code, kernels or further files to load.
_NOT_FOLLOWED = ("auto_map", "custom_pipelines", "transformers_weights")
_OF_A_LAYER = re.compile(r"(^|\.)(layer|layers|h|block)\.\d+\..*weight$")


def read_config(name: str) -> dict[str, Any]:
    if (file := pretrained_file(name, "config.json")) is None:
        raise InputError(f"{name} has no config.json. Give a Hugging Face model's name or folder.")
    return _json_object(file)


def _json_object(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}). Copy it again.") from error


def weight_files(name: str) -> list[Path]:
    if file := pretrained_file(name, "model.safetensors"):
        return [file]
    if (index := pretrained_file(name, "model.safetensors.index.json")) is None:
        raise InputError(
            f"{name} has no model.safetensors, and pickled weights can run code when loaded.\n"
            "If you trust it, convert it once, as docs/guides/backbones.md shows."
        )
    files = []
    for shard in sorted(set(map(str, _json_object(index).get("weight_map", {}).values()))):
        is_beside_it = Path(shard).name == shard and shard.endswith(".safetensors")
        if not is_beside_it or (file := pretrained_file(name, shard)) is None:
            raise InputError(f"{index} names {shard}, which is no safetensors file beside it.")
        files.append(file)
    if not files:
        raise InputError(f"{index} names no weights. Copy it again.")
    return files


def transformers_config(fields: Mapping[str, Any]) -> Any:
    """Only for a text model whose code is transformers' own."""
    try:
        from transformers import CONFIG_MAPPING, MODEL_MAPPING
    except ImportError as error:
        raise InputError(
            "this model's backbone runs on transformers. Install it: pip install transformers"
        ) from error

    kind = str(fields.get("model_type"))
    if kind not in CONFIG_MAPPING:
        raise InputError(
            f"transformers does not know models of type {kind}, and bigfair never runs a "
            "repository's own code.\nChoose another backbone, or upgrade transformers."
        )
    if fields.get("quantization_config"):
        raise InputError(f"this {kind} model is quantized. Choose its unquantized form.")
    model = MODEL_MAPPING.get(CONFIG_MAPPING[kind], None)
    if getattr(model, "main_input_name", None) != "input_ids":
        raise InputError(f"a model of type {kind} does not read text. Choose another backbone.")
    if "text_config" in fields:
        raise InputError(f"this {kind} model reads more than text. Choose its text-only form.")
    config = CONFIG_MAPPING[kind].from_dict(_only_data(fields))
    config._attn_implementation = "sdpa" if model._supports_sdpa else "eager"
    config.use_cache = False
    return config


def _only_data(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _only_data(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _NOT_FOLLOWED and "_implementation" not in name
    }


def text_encoder_of(model: Any) -> Any:
    """The part that turns tokens into states: of T5 its encoder, and of any not its pooler."""
    # A saved T5EncoderModel says that it is no encoder-decoder, but is built as one.
    has_both = model.config.is_encoder_decoder or {"encoder", "decoder"} <= set(model._modules)
    encoder = model.get_encoder() if has_both else model
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None
    return encoder


def load_original(name: str, fields: Mapping[str, Any]) -> Any:
    """As transformers runs it, in fp32."""
    from transformers import AutoModel

    try:
        config = transformers_config(fields)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if fields.get("auto_map"):
        # Some are bidirectional only through that code, and would run as causal ones without it.
        raise InputError(
            f"{name} names code of its own in config.json, and bigfair never runs a repository's "
            f"own code.\nChoose another backbone. If transformers' {config.model_type} is the same "
            "model, remove auto_map from config.json in a copy of its folder."
        )
    folder = weight_files(name)[0].parent
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{name} has an adapter beside it. Merge that in, and save the model anew."
        )
    try:
        model, report = AutoModel.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:  # transformers and safetensors raise many unrelated types.
        raise InputError(
            f"{name} cannot be loaded ({error}). Copy or download it again."
        ) from error
    encoder = text_encoder_of(model)
    needed = set(encoder.parameters())
    needed_names = {key for key, each in model.named_parameters() if each in needed}
    if missing := sorted(needed_names.intersection(report["missing_keys"])):
        raise InputError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}. Copy it again."
        )
    if unused := sorted(filter(_OF_A_LAYER.search, report["unexpected_keys"])):
        raise InputError(
            f"{name} has weights that its config.json has no use for, such as {unused[0]}."
        )
    return encoder.eval()

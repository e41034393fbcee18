"""Choosing this process's device, and refusing a GPU that the installed torch cannot drive."""

import ctypes
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from bigfair.core.errors import InputError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_REMEDY = (
    "Install a torch build for it. For V100s that is torch 2.9.1, or a CUDA 12.6 build (cu126) of "
    "a newer one.\nTo use the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
)


def choose_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not hidden and any(Path("/dev").glob("nvidia[0-9]*")):
            raise InputError(
                f"this machine has a GPU, but torch {torch.__version__} cannot use it.\n{_REMEDY}"
            )
        _keep_freed_memory()
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise InputError(
            f"this node has {torch.cuda.device_count()} GPUs, too few for local rank {local_rank}. "
            "Launch one process for each GPU."
        )
    device = torch.device("cuda", local_rank)
    capability = torch.cuda.get_device_capability(device)
    refuse_undrivable(torch.cuda.get_device_name(device), capability, torch.cuda.get_arch_list())
    torch.cuda.set_device(device)
    # On Hopper torch prefers cuDNN's attention, which stops to plan for every shape that it meets.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def _keep_freed_memory() -> None:
    """Have glibc keep freed memory. Page faults on new activations took a quarter of each step."""
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, most_mappings = ctypes.CDLL(None), -1, -4
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(most_mappings, 0)


def refuse_undrivable(name: str, capability: tuple[int, int], built_for: Sequence[str]) -> None:
    """Binary kernels (sm_) serve later GPUs of their generation, and PTX (compute_) all later."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for)):
        older = (int(major), int(minor)) <= capability
        if older and (kind == "compute" or int(major) == capability[0]):
            return
    if torch.version.hip is None:
        raise InputError(
            f"torch {torch.__version__} has no kernels for the {name} (sm_{capability[0]}"
            f"{capability[1]}), only for {', '.join(built_for)}.\n{_REMEDY}"
        )


def resolve_precision(precision: str, device: torch.device) -> str:
    if precision == "auto":
        return "fp16" if device.type == "cuda" else "fp32"
    if precision == "bf16" and device.type == "cuda" and torch.cuda.get_device_capability()[0] < 8:
        raise InputError(f"the {torch.cuda.get_device_name()} has no bf16. Use --precision fp16.")
    return precision

"""The most memory that some work takes on a device."""

import ctypes
import threading
from collections.abc import Callable

import torch


class _Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def bytes_in_use(device: torch.device) -> int:
    """On a CPU this asks glibc, since the resident size also counts memory that was freed."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    if not (ask := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    ask.restype = _Heap
    counts, mapped, on_heap = ask().counts, 4, 7
    return counts[mapped] + counts[on_heap]


def with_peak(device: torch.device, work: Callable):
    """The work's result, and the most bytes that it held on top of those held before."""
    before, done = bytes_in_use(device), threading.Event()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return work(), torch.cuda.max_memory_allocated() - before
    seen = [before]

    def watch() -> None:
        while not done.wait(0.05):
            seen.append(bytes_in_use(device))

    threading.Thread(target=watch, daemon=True).start()
    result = work()
    done.set()
    return result, max(seen) - before

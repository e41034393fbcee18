"""What a device can do at best, and the most memory that some work takes on it."""

import ctypes
import threading
from collections.abc import Callable

import torch

from bigfair.model.linear import linear


def matmul_peak(setup) -> float:
    """Operations a second, on the size of square matrix that suits the device best."""
    dtype, best = torch.float16 if setup.half else torch.float32, 0.0
    sizes = (4096, 8192) if setup.device.type == "cuda" else (256,) if setup.half else (1024, 2048)
    for size in sizes * 5:
        square = torch.randn(size, size, device=setup.device).to(dtype)
        started = setup.now()
        linear(square, square)
        best = max(best, 2 * size**3 / (setup.now() - started))
    return best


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

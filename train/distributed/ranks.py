"""The processes of one job. With no launcher there is one, and it takes the same path."""

import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bigfair.core.console import log_file
from bigfair.core.errors import BigfairError
from bigfair.model.kernels.threads import limit_threads
from bigfair.train.distributed.devices import choose_device

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device
    control: Any  # a gloo group for small messages, which then never wait for a GPU

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Result) -> list[Result]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If any rank fails, all fail alike, and none is left waiting."""
        try:
            outcome: Any = work()
        except (BigfairError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for each in outcomes:
            if isinstance(each, Exception):
                raise each
        return outcomes

    def by_leader(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank alone, and give all ranks its result or its error."""
        results: list[Any] = self.together(lambda: work() if self.leads else None)
        result: Result = results[0]
        return result

    def any_of(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has raised it."""
        if self.count == 1:
            return list(flags)
        raised = torch.tensor(flags, dtype=torch.int32)  # on the host
        dist.all_reduce(raised, group=self.control)
        return [count > 0 for count in raised.tolist()]

    def copy_from_leader(self, tensor: Tensor) -> None:
        if self.count > 1:
            dist.broadcast(tensor, src=0)

    def exchange(self, share: Tensor) -> Tensor:
        """All ranks' equally long shares end to end, differentiably."""
        if self.count == 1:
            return share
        whole: Tensor = _Exchange.apply(share, self.rank, self.count)  # type: ignore[no-untyped-call]
        return whole


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, share: Tensor, rank: int, count: int) -> Tensor:
        context.rank, context.count = rank, count
        shares = [torch.empty_like(share) for _ in range(count)]
        dist.all_gather(shares, share.contiguous())
        return torch.cat(shares)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Every rank computes the same whole loss, so its own slice needs no message. DeepSpeed
        # then averages over ranks what ought to be summed, which the factor undoes.
        return gradient.chunk(context.count)[context.rank] * context.count, None, None


@contextmanager
def cluster_failures(if_out_of_memory: str) -> Iterator[None]:
    """Turn a lost rank or a full GPU into one message."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise BigfairError(f"the GPU is out of memory. {if_out_of_memory}") from error
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or re.search("gloo|nccl", str(error), re.I)):
            raise
        print(error, file=log_file())
        raise BigfairError(
            f"another rank has died or does not answer (see {log_file().name}).\n"
            "Repeat the command, on any number of ranks: it goes on from what was saved."
        ) from error


def join_ranks(timeout_minutes: float) -> Ranks:
    """Join the launcher's process group, or make a group of one. It lasts as long as the process."""
    if not dist.is_initialized():
        _start_group(timedelta(minutes=timeout_minutes))
    return _current(timedelta(minutes=timeout_minutes))


def _start_group(timeout: timedelta) -> None:
    count = int(os.environ.get("WORLD_SIZE", 1))
    # DeepSpeed would look for MPI without this.
    device = choose_device(int(os.environ.setdefault("LOCAL_RANK", "0")))
    backend = "nccl" if device.type == "cuda" else "gloo"
    on_one_machine = count == 1 or os.environ["MASTER_ADDR"] in ("127.0.0.1", "localhost")
    if on_one_machine:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    limit_threads(int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1")))
    if count == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]  # It opens no port.
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        return
    rank = int(os.environ["RANK"])
    private = on_one_machine and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    meeting = _loopback_store(rank, count, timeout) if private else None
    dist.init_process_group(backend, timeout=timeout, store=meeting, rank=rank, world_size=count)


def _loopback_store(rank: int, count: int, timeout: timedelta) -> Any:
    """torch's own rendezvous listens on every interface, which a shared machine should not do."""
    host, port = "127.0.0.1", int(os.environ["MASTER_PORT"])
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    return dist.TCPStore(  # type: ignore[attr-defined]
        host, port, count, rank == 0, timeout, master_listen_fd=listener
    )


@cache
def _current(timeout: timedelta) -> Ranks:
    control = dist.new_group(backend="gloo", timeout=timeout) if dist.get_world_size() > 1 else None
    device = choose_device(int(os.environ.get("LOCAL_RANK", 0)))
    return Ranks(dist.get_rank(), dist.get_world_size(), device, control)

"""The processes of one job. With no launcher there is one, and it takes the same path."""

import atexit
import ipaddress
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from bigfair.core.console import log_file, screen_descriptor, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.model.kernels import limit_threads
from bigfair.train.distributed.devices import choose_device

Result = TypeVar("Result")
# A shell that waits for one line. If its input ends without one, this process has died.
_WATCHER = 'trap "" INT TERM; read -r _ || { echo "$1"; tail -n 20 "$2"; }'


class JointError(BigfairError):
    """All ranks raise it at the same step."""


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device
    timeout: timedelta = timedelta(minutes=15)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Result) -> list[Result]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, _control_group(self.timeout))
        return values

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Run `work` on every rank, and return all results. If one rank fails, all raise its error."""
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
        dist.all_reduce(raised, group=_control_group(self.timeout))
        return [count > 0 for count in raised.tolist()]

    def by_leader_at_length(self, work: Callable[[], Result]) -> Result:
        """`by_leader`, for work that may outlast the timeout. Meanwhile the leader says it lives."""
        if self.count == 1:
            return work()
        is_done, heartbeat = threading.Event(), self.timeout.total_seconds() / 4

        def keep_in_touch() -> None:
            while not self.any_of(self.leads and is_done.wait(heartbeat))[0]:
                pass

        def work_in_touch() -> Result:
            with ThreadPoolExecutor(1, "heartbeat") as thread:
                thread.submit(keep_in_touch)
                try:
                    return work()
                finally:
                    is_done.set()

        if not self.leads:
            keep_in_touch()
        return self.by_leader(work_in_touch)

    def concatenated(self, share: Tensor) -> Tensor:
        """The values of all ranks' shares, which are equally long."""
        if self.count == 1:
            return share
        whole = share.new_empty((self.count * len(share), *share.shape[1:]))
        dist.all_gather(list(whole.chunk(self.count)), share)
        return whole

    def linked(self, whole: Tensor, share: Tensor) -> Tensor:
        """What `concatenated` gave, with a gradient that flows back into this rank's share."""
        if self.count == 1:
            return share
        linked: Tensor = _Linked.apply(whole, share, self.rank, self.count)  # type: ignore[no-untyped-call]
        return linked


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, _share: Tensor, rank: int, count: int) -> Tensor:
        context.rank, context.count = rank, count
        return whole.view_as(whole)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        # Every rank computes the same whole loss, so its own slice needs no message. DeepSpeed
        # then averages over ranks what ought to be summed, which the factor undoes.
        return None, gradient.chunk(context.count)[context.rank] * context.count, None, None


@contextmanager
def cluster_failures(if_out_of_memory: str) -> Iterator[None]:
    """Turn a lost rank or a full GPU into one message."""
    try:
        with _showing_log_after_crash(), _not_waiting_after_a_crash():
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


def local_ranks() -> int:
    """The number of ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1"))


def join_ranks(timeout_minutes: float) -> Ranks:
    """Join the launcher's process group, or make a group of one. It lasts as long as the process."""
    timeout = timedelta(minutes=timeout_minutes)
    _apply_to_later_groups(timeout)
    if not dist.is_initialized():
        _start_group(timeout)
        atexit.register(_leave_group)
    if dist.get_world_size() > 1:
        _control_group(timeout)
    device = choose_device(int(os.environ.get("LOCAL_RANK", 0)))
    return Ranks(dist.get_rank(), dist.get_world_size(), device, timeout)


def _leave_group() -> None:
    """End the groups' threads while Python still runs.

    NCCL may otherwise hang the exit. A gloo thread aborts the process if it frees the last
    message's tensors as Python shuts down, and it ends only with the last reference to its group.
    """
    _control_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _not_waiting_after_a_crash() -> Iterator[None]:
    """A rank that fails alone must exit at once. Leaving its groups could wait for the others."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, JointError):
            atexit.unregister(_leave_group)
        raise


def _apply_to_later_groups(timeout: timedelta) -> None:
    """DeepSpeed makes its own groups, with torch's default timeout, which has no public setter."""
    defaults: Any = dist.distributed_c10d
    defaults.default_pg_timeout = defaults.default_pg_nccl_timeout = timeout
    if getattr(defaults, "_get_default_timeout", lambda _: None)("gloo") != timeout:
        warn(f"with torch {torch.__version__}, timeout_minutes may not cover DeepSpeed's groups.")


def _start_group(timeout: timedelta) -> None:
    count = int(os.environ.get("WORLD_SIZE", 1))
    # DeepSpeed would look for MPI without this.
    device = choose_device(int(os.environ.setdefault("LOCAL_RANK", "0")))
    backend = "nccl" if device.type == "cuda" else "gloo"
    limit_threads(local_ranks())
    refuse_unknown_interfaces()
    if count == 1:
        keep_to_loopback()
        store = dist.HashStore()  # type: ignore[attr-defined]  # It opens no port.
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        return
    rank = int(os.environ["RANK"])
    try:
        store = meet(rank, count, timeout)
    except (RuntimeError, OSError) as error:
        raise could_not_meet(error) from error
    try:
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=count)
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects only when it is first used.
        _control_group(timeout)
    except RuntimeError as error:
        raise could_not_connect(error) from error


@cache
def _control_group(timeout: timedelta) -> Any:
    """A gloo group for small messages, which then never wait for a GPU."""
    return dist.new_group(backend="gloo", timeout=timeout)


@contextmanager
def _showing_log_after_crash() -> Iterator[None]:
    """Print the end of this rank's log file if it is killed or aborts, as NCCL's watchdog makes it.

    This is only for a launcher's job, whose user sees its output but not the files on its nodes.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    log = log_file().name
    heading = f"error: rank {os.environ['RANK']} on {socket.gethostname()} has died. {log} ends:"
    command = ["sh", "-c", _WATCHER, "watcher", heading, log]
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=screen_descriptor())
    try:
        yield
    finally:
        watcher.communicate(b"\n")


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def refuse_unknown_interfaces() -> None:
    """Gloo takes whole names. NCCL takes beginnings, whole names after =, and exceptions after ^."""
    present = list(psutil.net_if_addrs())
    gloo, nccl = os.environ.get(_GLOO), os.environ.get(_NCCL)
    if gloo and not set(gloo.split(",")) <= set(present):
        raise _no_such_interface(_GLOO, present)
    if nccl and not nccl.startswith("^"):
        beginnings = tuple(nccl.removeprefix("=").split(","))
        if not any(name.startswith(beginnings) for name in present):
            raise _no_such_interface(_NCCL, present)


def _no_such_interface(variable: str, present: list[str]) -> InputError:
    return InputError(
        f"{variable} is {os.environ[variable]}, but {socket.gethostname()} has no such network "
        f"interface.\nName the one of {', '.join(present)} that reaches the other nodes, or unset it."
    )


def keep_to_loopback() -> None:
    """For a rank that is alone, since gloo and NCCL would otherwise listen on the network."""
    for variable in (_GLOO, _NCCL):
        os.environ.setdefault(variable, LOOPBACK)


def meet(rank: int, count: int, timeout: timedelta) -> Any:
    """A store that all ranks share. This also sets gloo's interface, unless the user has."""
    if os.environ["MASTER_ADDR"] not in ("127.0.0.1", "localhost"):
        store = _launchers_store(rank, count, timeout)
        _choose_interface(store, rank, count)
        return store
    os.environ.setdefault(_GLOO, LOOPBACK)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _launchers_store(rank, count, timeout)
    # torch's own rendezvous listens on every interface, which a shared machine should not do.
    host, port = "127.0.0.1", int(os.environ["MASTER_PORT"])
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    return dist.TCPStore(  # type: ignore[attr-defined]
        host, port, count, rank == 0, timeout, master_listen_fd=listener
    )


def _launchers_store(rank: int, count: int, timeout: timedelta) -> Any:
    store, _, _ = next(dist.rendezvous("env://", rank, count, timeout=timeout))  # type: ignore[attr-defined]
    store.set_timeout(timeout)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives each.
    return dist.PrefixStore(f"bigfair-{attempt}", store)  # type: ignore[attr-defined]


def _choose_interface(store: Any, rank: int, count: int) -> None:
    """Gloo would take the host name's address, which on Debian and Ubuntu is often 127.0.1.1."""
    own = _address_toward(os.environ["MASTER_ADDR"])
    store.set(f"address-{rank}", own)
    addresses = [store.get(f"address-{each}").decode() for each in range(count)]
    elsewhere = [each for each in addresses if not _is_loopback(each)]
    if elsewhere and _is_loopback(own):  # The first node knows itself by that address.
        own = _address_toward(elsewhere[0])
    interfaces = psutil.net_if_addrs().items()
    named = (name for name, theirs in interfaces if any(each.address == own for each in theirs))
    if fitting := LOOPBACK if _is_loopback(own) else next(named, None):
        os.environ.setdefault(_GLOO, fitting)


def _address_toward(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It sends nothing, and only asks for a route.
        return str(probe.getsockname()[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def could_not_meet(cause: object) -> InputError:
    place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    return InputError(
        f"the ranks could not meet at {place} ({_first_line(cause)}).\n"
        "Check that all of them have started, and that MASTER_ADDR is the first node's address."
    )


def could_not_connect(cause: object) -> InputError:
    chosen = ", ".join(f"{name}={os.environ.get(name, 'unset')}" for name in (_GLOO, _NCCL))
    return InputError(
        f"all ranks have started, but cannot reach each other on their network interfaces "
        f"({chosen}: {_first_line(cause)}).\nSet both to the one that joins the nodes. "
        f"{socket.gethostname()} has {', '.join(psutil.net_if_addrs())}."
    )


def _first_line(cause: object) -> str:
    return str(cause).partition("\n")[0][:200]

"""The processes of one job. With no launcher there is one, and it takes the same path."""

import atexit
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
from ipaddress import ip_address
from typing import Any, TypeVar, cast

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from bigfair.core.console import log_file, screen_descriptor, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.model.kernels import limit_threads
from bigfair.train.distributed.devices import choose_device

Result = TypeVar("Result")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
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
        return cast(Result, self.together(lambda: work() if self.leads else None)[0])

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


def local_ranks() -> int:
    """The number of ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1"))


def join_ranks(timeout_minutes: float) -> Ranks:
    """Join the launcher's process group, or make a group of one. It lasts as long as the process."""
    timeout = timedelta(minutes=timeout_minutes)
    # DeepSpeed makes its own groups, with torch's default timeout, which has no public setter.
    defaults: Any = dist.distributed_c10d
    defaults.default_pg_timeout = defaults.default_pg_nccl_timeout = timeout
    if getattr(defaults, "_get_default_timeout", lambda _: None)("gloo") != timeout:
        warn(f"with torch {torch.__version__}, timeout_minutes may not cover DeepSpeed's groups.")
    # Without that variable, DeepSpeed would look for MPI.
    device = choose_device(int(os.environ.setdefault("LOCAL_RANK", "0")))
    if not dist.is_initialized():
        _start_group(device, timeout)
        atexit.register(_leave_group)
    if dist.get_world_size() > 1:
        _control_group(timeout)
    return Ranks(dist.get_rank(), dist.get_world_size(), device, timeout)


def _start_group(device: torch.device, timeout: timedelta) -> None:
    count = int(os.environ.get("WORLD_SIZE", 1))
    backend = "nccl" if device.type == "cuda" else "gloo"
    limit_threads(local_ranks())
    refuse_unknown_interfaces()
    if count == 1:
        keep_to_loopback()
        store = dist.HashStore()  # type: ignore[attr-defined]  # It opens no port.
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        return
    rank, host, port = int(os.environ["RANK"]), os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    try:
        store = _meet(host, int(port), rank, count, timeout)
    except (RuntimeError, OSError) as error:
        raise InputError(
            f"the ranks could not meet at {host}:{port} ({_first_line(error)}).\n"
            "Check that all of them have started, and that MASTER_ADDR is the first node's address."
        ) from error
    try:
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=count)
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects only when it is first used.
        _control_group(timeout)
    except RuntimeError as error:
        chosen = ", ".join(f"{name}={os.environ.get(name, 'unset')}" for name in (_GLOO, _NCCL))
        raise InputError(
            f"all ranks have started, but cannot reach each other on their network interfaces "
            f"({chosen}: {_first_line(error)}).\nSet both to the one that joins the nodes. "
            f"{socket.gethostname()} has {', '.join(psutil.net_if_addrs())}."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]


@cache
def _control_group(timeout: timedelta) -> Any:
    """A gloo group for small messages, which then never wait for a GPU."""
    return dist.new_group(backend="gloo", timeout=timeout)


def _leave_group() -> None:
    """End the groups' threads while Python still runs.

    NCCL may otherwise hang the exit. A gloo thread aborts the process if it frees the last
    message's tensors as Python shuts down, and it ends only with the last reference to its group.
    """
    _control_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def refuse_unknown_interfaces() -> None:
    """Gloo takes whole names. NCCL takes beginnings, whole names after =, and exceptions after ^."""
    present = list(psutil.net_if_addrs())
    gloo = os.environ.get(_GLOO, "")
    nccl = os.environ.get(_NCCL, "")
    beginnings = tuple(nccl.removeprefix("=").split(","))
    for variable, is_known in (
        (_GLOO, set(gloo.split(",")) <= set(present)),
        (_NCCL, nccl.startswith("^") or any(name.startswith(beginnings) for name in present)),
    ):
        if os.environ.get(variable) and not is_known:
            raise InputError(
                f"{variable} is {os.environ[variable]}, but {socket.gethostname()} has no such "
                f"network interface.\nName the one of {', '.join(present)} that reaches the other "
                "nodes, or unset it."
            )


def keep_to_loopback() -> None:
    """For a rank that is alone, since gloo and NCCL would otherwise listen on the network."""
    for variable in (_GLOO, _NCCL):
        os.environ.setdefault(variable, LOOPBACK)


def _meet(host: str, port: int, rank: int, count: int, timeout: timedelta) -> Any:
    """A store that all ranks share. This also sets gloo's interface, unless the user has."""
    is_one_node = host in ("127.0.0.1", "localhost")
    if is_one_node:
        os.environ.setdefault(_GLOO, LOOPBACK)
    if is_one_node and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # torch's own rendezvous listens on every interface, which a shared machine should not do.
        listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
        return dist.TCPStore(  # type: ignore[attr-defined]
            "127.0.0.1", port, count, rank == 0, timeout, master_listen_fd=listener
        )
    store, _, _ = next(dist.rendezvous("env://", rank, count, timeout=timeout))  # type: ignore[attr-defined]
    store.set_timeout(timeout)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives each.
    store = dist.PrefixStore(f"bigfair-{attempt}", store)  # type: ignore[attr-defined]
    if not is_one_node:
        _choose_interface(store, host, rank, count)
    return store


def _choose_interface(store: Any, host: str, rank: int, count: int) -> None:
    """Gloo would take the host name's address, which on Debian and Ubuntu is often 127.0.1.1."""
    own = _address_toward(host)
    store.set(f"address-{rank}", own)
    addresses = [store.get(f"address-{each}").decode() for each in range(count)]
    elsewhere = [each for each in addresses if not ip_address(each).is_loopback]
    if elsewhere and ip_address(own).is_loopback:  # The first node knows itself by that address.
        own = _address_toward(elsewhere[0])
    interfaces = psutil.net_if_addrs().items()
    named = (name for name, theirs in interfaces if any(each.address == own for each in theirs))
    if fitting := LOOPBACK if ip_address(own).is_loopback else next(named, None):
        os.environ.setdefault(_GLOO, fitting)


def _address_toward(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It sends nothing, and only asks for a route.
        return str(probe.getsockname()[0])


@contextmanager
def cluster_failures(if_out_of_memory: str) -> Iterator[None]:
    """Turn a lost rank or a full GPU into one message."""
    watcher = _watch_for_a_crash() if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None
    try:
        yield
    except JointError:
        raise
    except BaseException as error:
        # A rank that fails alone must exit at once. Leaving its groups could wait for the others.
        atexit.unregister(_leave_group)
        if isinstance(error, torch.OutOfMemoryError):
            raise BigfairError(f"the GPU is out of memory. {if_out_of_memory}") from error
        names_a_group = isinstance(error, RuntimeError) and re.search("gloo|nccl", str(error), re.I)
        if not (names_a_group or isinstance(error, dist.DistError)):
            raise
        print(error, file=log_file())
        raise BigfairError(
            f"another rank has died or does not answer (see {log_file().name}).\n"
            "Repeat the command, on any number of ranks: it goes on from what was saved."
        ) from error
    finally:
        if watcher:
            watcher.communicate(b"\n")


def _watch_for_a_crash() -> subprocess.Popen[bytes]:
    """Print the end of this rank's log file if it is killed or aborts, as NCCL's watchdog makes it.

    This is only for a launcher's job, whose user sees its output but not the files on its nodes.
    """
    log = log_file().name
    heading = f"error: rank {os.environ['RANK']} on {socket.gethostname()} has died. {log} ends:"
    command = ["sh", "-c", _WATCHER, "watcher", heading, log]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=screen_descriptor())

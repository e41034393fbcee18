"""How the ranks of a job find each other, and which network interface they then use."""

import ipaddress
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from bigfair.core.errors import InputError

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

"""Chooses gloo's network interface. Left alone, it takes the one that the host name resolves to, often loopback."""

import contextlib
import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from strategies.mesh.collectives import Group


def choose_gloo_interface() -> None:
    """Set GLOO_SOCKET_IFNAME, if it is unset, to the interface that reaches the master.

    Collective once there is a process group. Only then can the master's own machine learn where the others are.
    """
    own = address_towards(os.environ.get("MASTER_ADDR", ""))
    if dist.is_initialized():
        remote = [each for each in Group(dist.group.WORLD).all_gather_object(own) if each and not is_loopback(each)]
        own = address_towards(remote[0]) if remote and is_loopback(own) else own
    elif is_loopback(own) and os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE"):
        return
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`, or "" if there is none. Nothing is sent."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    return ""


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"
